"""What vLLM's names are here, so that a script that was written for it gets a useful error."""

from __future__ import annotations

from collections.abc import Mapping

_CONSTRAINT = "pass regex, json_schema, ebnf or choice to SamplingParams itself"
_ADAPTER = "LLM(model, adapter=FOLDER) merges one LoRA adapter, and update_weights swaps it"
_DECODE = "llm.get_tokenizer().decode(output.token_ids) gives the text with every token"
_SPECULATION = (
    'pass plugins={"spec": {"method": "ngram"}}, or another method of docs/speculation.md'
)
_RANKS = "use tensor_parallel_size or data_parallel_size; either also spreads a model's experts"
_GENERATES = "this engine only generates; SamplingParams(prompt_logprobs=0) scores a prompt"
_PROMPT = "a prompt is text or a list of token ids"

WITHOUT_EFFECT = {
    "cpu_offload_gb": (0,),
    "disable_custom_all_reduce": (True, False),
    "disable_log_stats": (True, False),
    "enable_chunked_prefill": (True,),
    "enable_lora": (False,),
    "enable_sleep_mode": (True, False),
    "pipeline_parallel_size": (1,),
    "tokenizer_mode": ("auto",),
    "trust_remote_code": (True, False),
}
"""Arguments of `LLM` that most scripts pass, with the values that ask for nothing here."""

SETTINGS = {
    "block_size": "the attention backend chooses the size of a page",
    "compilation_config": "graphs are captured as their shapes come up, unless enforce_eager",
    "cpu_offload_gb": "routed experts that do not fit stay on the host: see resident_experts_gb",
    "device": "use accelerator",
    "distributed_executor_backend": _RANKS,
    "download_dir": "set the variable HF_HOME",
    "enable_chunked_prefill": "it is always on, and max_num_batched_tokens sets the chunks' size",
    "enable_expert_parallel": _RANKS,
    "enable_lora": _ADAPTER,
    "enable_return_routed_experts": "use SamplingParams(return_routed_experts=True)",
    "generation_config": "only end tokens are read from it; put the rest in SamplingParams",
    "guided_decoding_backend": "see docs/structured-output.md for the table plugins.structured",
    "kv_cache_memory_bytes": "use kv_cache_tokens",
    "limit_mm_per_prompt": "leave it out: only max_model_len limits a prompt's images",
    "max_logprobs": "leave it out: logprobs may list the whole vocabulary",
    "max_lora_rank": _ADAPTER,
    "max_loras": _ADAPTER,
    "num_gpu_blocks_override": "use kv_cache_tokens",
    "pipeline_parallel_size": _RANKS,
    "rope_scaling": 'use hf_overrides={"rope_scaling": ...}',
    "runner": _GENERATES,
    "seed": "use SamplingParams(seed=...), with another seed for each prompt that is to differ",
    "speculative_config": _SPECULATION,
    "swap_space": "leave it out: a preempted request is recomputed",
    "task": _GENERATES,
    "tokenizer_mode": "leave it out: the tokenizer is the checkpoint's tokenizer.json",
}
SAMPLING = {
    "allowed_token_ids": "use choice or regex, or give those tokens a large logit_bias",
    "bad_words": "give their tokens a logit_bias of -100",
    "best_of": "use n, and rank the outputs by sum(output.token_logprobs)",
    "detokenize": "leave it out: text is decoded once, when an output ends",
    "guided_decoding": _CONSTRAINT,
    "include_stop_str_in_output": "use output.text + (output.stop_reason or '')",
    "logits_processors": "use logit_bias, or regex, json_schema, ebnf or choice",
    "output_kind": "llm.generate gives whole outputs, and llm.stream gives deltas",
    "skip_special_tokens": f"leave it out; {_DECODE}",
    "spaces_between_special_tokens": "leave it out: no spaces are added",
    "structured_outputs": _CONSTRAINT,
    "truncate_prompt_tokens": "cut the prompt yourself: llm.get_tokenizer().encode(text)[-count:]",
    "use_beam_search": "there is no beam search; n gives several samples",
}
CALLS = {
    "add_generation_prompt": 'use chat_template_kwargs={"add_generation_prompt": ...}',
    "chat_template": "use LLM(model, chat_template=...)",
    "continue_final_message": 'use chat_template_kwargs={"continue_final_message": True}',
    "guided_options_request": _CONSTRAINT,
    "lora_request": _ADAPTER,
    "multi_modal_data": "images go to llm.chat, as the image_url parts of a message",
    "priority": "requests start in the order of the prompts",
    "prompt_embeds": _PROMPT,
    "prompt_token_ids": "pass the lists of token ids as the prompts",
}
LLM = {
    "apply_model": "update_weights gives the model new weights",
    "beam_search": SAMPLING["use_beam_search"],
    "classify": _GENERATES,
    "collective_rpc": "update_weights, sleep and wake_up reach every rank",
    "embed": _GENERATES,
    "encode": _GENERATES,
    "get_default_sampling_params": "use SamplingParams()",
    "get_metrics": "use stats()",
    "llm_engine": "use engine, and engine.settings for limits such as max_model_len",
    "score": _GENERATES,
}
RESULT = {
    "finished": "every result is finished; its error is None unless it was refused",
    "metrics": "use llm.stats()",
    "request_id": "results come in the order of the prompts",
}
OUTPUT = {
    "cumulative_logprob": "use sum(output.token_logprobs)",
    "logprobs": "use token_logprobs for the drawn tokens, and top_logprobs for the likeliest",
}
LOGPROB = {
    "decoded_token": "use llm.get_tokenizer().decode(token_id)",
    "rank": "after the prompt's own token, the likeliest are listed in falling order",
}
IMPORTS = {
    "CompletionOutput": "use deepinfer_core.api.Output",
    "GuidedDecodingParams": _CONSTRAINT,
    "LLMEngine": "use LLM(...).engine",
    "LoRARequest": _ADAPTER,
    "RequestOutput": "use deepinfer_core.api.Result",
    "StructuredOutputsParams": _CONSTRAINT,
    "TextPrompt": _PROMPT,
    "TokensPrompt": _PROMPT,
}


def advice(name: str, table: Mapping[str, str]) -> str | None:
    return f"{name} is vLLM's: {table[name]}" if name in table else None


def no_attribute(owner: object, name: str, table: Mapping[str, str]) -> AttributeError:
    usual = f"{type(owner).__name__!r} object has no attribute {name!r}"
    return AttributeError(advice(name, table) or usual, name=name, obj=owner)
