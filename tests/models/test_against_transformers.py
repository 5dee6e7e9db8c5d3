"""In float32, every family gives transformers' greedy tokens and log-probabilities."""

import json

import pytest
import torch
import transformers

from deepinfer_core import LLM, SamplingParams
from tests.support import GRANITE, SMOLLM2, from_the_hub

TOLERANCE = 2e-3

COMMON = {
    "vocab_size": 200,
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GRANITE_FACTORS = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.7,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
TINY = {
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "llama-biased": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4},
        },
    ),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN, "max_position_embeddings": 64}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    "qwen3-moe-unnormalised": ("qwen3_moe", EXPERTS | {"decoder_sparse_step": 2}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": 256}),
    "granite": ("granite", GRANITE_FACTORS | {"mlp_bias": True}),
    "granite-moe": ("granitemoe", GRANITE_FACTORS | {"num_local_experts": 5}),
}


def assert_agrees(oracle, results):
    """One pass over prompt and output shows what greedy decoding would have chosen at each step."""
    for result in results:
        prompt, output = result.prompt_token_ids, result.outputs[0]
        ids = torch.tensor(prompt + output.token_ids)
        with torch.inference_mode():
            logprobs = oracle(ids[None, :-1]).logits[0].log_softmax(dim=-1)
        expected = logprobs.gather(1, ids[1:, None])[:, 0]

        assert output.token_ids == logprobs[len(prompt) - 1 :].argmax(dim=-1).tolist()
        of_prompt = [at[t] for at, t in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)]
        ours = torch.tensor(of_prompt + output.token_logprobs)
        torch.testing.assert_close(ours, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("name", TINY)
def test_tiny_random_checkpoint(name, accelerator, tmp_path):
    model_type, settings = TINY[name]
    config = transformers.AutoConfig.for_model(model_type, **COMMON | settings)
    torch.manual_seed(0)
    oracle = transformers.AutoModelForCausalLM.from_config(config).eval()
    for key, parameter in oracle.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in key), std=0.15)
    oracle.save_pretrained(tmp_path, max_shard_size="300KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1

    prompts = [torch.randint(200, (length,)).tolist() for length in (1, 17, 150)]
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, prompt_logprobs=0)
    with LLM(tmp_path, accelerator=accelerator, dtype="float32", max_num_batched_tokens=70) as llm:
        assert_agrees(oracle, llm.generate(prompts, params))


@pytest.mark.parametrize("model", [SMOLLM2, GRANITE])
def test_trained_checkpoint(model):
    questions = ["What is 17 times 3?", "What is the capital of France?"]
    conversations = [[{"role": "user", "content": question}] for question in questions]
    params = SamplingParams(temperature=0, max_tokens=16, prompt_logprobs=0)
    with LLM(from_the_hub(model), accelerator="cpu", dtype="float32", kv_cache_tokens=512) as llm:
        results = llm.chat(conversations, params)

    assert "Paris" in results[1].outputs[0].text
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    assert_agrees(oracle, results)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"architectures": None}, "architectures"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
    ],
)
def test_what_is_not_supported_is_named(change, named, tiny_llama, tmp_path):
    config = json.loads((tiny_llama / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    (tmp_path / "model.safetensors").symlink_to(tiny_llama / "model.safetensors")
    with pytest.raises(RuntimeError, match=named):
        LLM(tmp_path)
