"""A script that was written for vLLM runs, or is told our spelling."""

import copy
import json
import pickle

import pytest

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import Output, Result, Settings, vllm_names

PARAMS = SamplingParams(max_tokens=3, temperature=0, top_k=-1, stop=None, prompt_logprobs=1)
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    usual = {"trust_remote_code": True, "tensor_parallel_size": 1, "quantization": None}
    usual |= {"kv_cache_dtype": "auto", "cpu_offload_gb": 0, "enable_lora": False}
    with LLM(model=str(tiny_llama), accelerator="cpu", batch_invariant=True, **usual) as llm:
        yield llm


def test_a_typical_script_runs(llm):
    [expected] = llm.generate("Hi", PARAMS)
    prompts = ["Hi", {"prompt": "Hi"}, {"prompt_token_ids": expected.prompt_token_ids}]
    results = llm.generate(prompts=prompts, sampling_params=PARAMS, lora_request=None)
    results += llm.generate(prompts[2], PARAMS, use_tqdm=False)
    assert [result.prompt for result in results] == ["Hi", "Hi", None, None]
    assert all(result.outputs == expected.outputs for result in results)
    scores = expected.prompt_logprobs[1]
    assert [value.logprob for value in scores.values()] == list(dict(scores).values())
    for token_id, value in scores.items():
        assert scores[token_id].logprob == scores.get(token_id).logprob == value.logprob < 0
    assert scores.get(-1) is None
    assert copy.deepcopy(scores) == scores
    assert json.dumps(scores) == json.dumps(dict(scores))
    assert pickle.loads(pickle.dumps(expected)) == expected

    [reply] = llm.chat(messages=MESSAGES, sampling_params=PARAMS)
    assert reply.outputs == llm.chat(MESSAGES, PARAMS)[0].outputs


@pytest.mark.parametrize(
    ("line", "ours"),
    [
        ("LLM('any', seed=0)", r"SamplingParams\(seed"),
        ("LLM('any', pipeline_parallel_size=2)", "data_parallel_size"),
        ("LLM('any', enable_chunked_prefill=False)", "max_num_batched_tokens"),
        ("LLM('any', dtype='half')", "'bfloat16'"),
        ("SamplingParams(best_of=4)", "use n"),
        ("SamplingParams(guided_decoding=object())", "json_schema"),
        ("PARAMS.max_tokens = 8", r"model_copy\(update=\{'max_tokens': 8\}\)"),
        ("llm.generate(prompt_token_ids=[[5]])", "as the prompts"),
        ("llm.generate('Hi', lora_request=object())", "adapter="),
        ("llm.generate('Hi', PARAMS, sampling_params=PARAMS)", "given already"),
        ("llm.generate('Hi', parms=None)", "unexpected keyword argument 'parms'"),
        ("llm.generate({'prompt': 'Hi', 'multi_modal_data': {}})", "llm.chat"),
        ("llm.generate(MESSAGES)", "llm.chat"),
        ("llm.chat(MESSAGES, chat_template='')", r"LLM\(model, chat_template"),
        ("llm.get_tokenizer()('a', padding=True)", "AutoTokenizer"),
        ("llm.get_tokenizer().chat_template", "AutoTokenizer"),
        ("llm.llm_engine", "use engine"),
        ("Result().request_id", "in the order of the prompts"),
        ("Output().logprobs", "token_logprobs"),
        ("Output().cumulative_logprob", r"sum\(output.token_logprobs\)"),
        ("llm.generate('Hi', PARAMS)[0].prompt_logprobs[1][105].decoded_token", "get_tokenizer"),
        ("from deepinfer_core import RequestOutput", "api.Result"),
    ],
)
def test_an_error_names_our_spelling(llm, line, ours):
    with pytest.raises((ValueError, TypeError, AttributeError, ImportError), match=ours):
        exec(line, globals() | {"llm": llm})


def test_a_script_that_never_reads_errors_is_told_of_a_refusal(llm, caplog):
    llm.generate("Hi", PARAMS)
    assert not caplog.records
    llm.generate(["Hi", ""], PARAMS)
    [warning] = caplog.messages
    assert "1 of 2 prompts were refused" in warning and "index 1: the prompt is empty" in warning


def test_no_advice_is_about_a_name_that_we_have():
    assert not vllm_names.SETTINGS.keys() & Settings.model_fields
    assert not vllm_names.SAMPLING.keys() & SamplingParams.model_fields
    for owner, table in ((LLM, "LLM"), (Result(), "RESULT"), (Output(), "OUTPUT")):
        assert not any(hasattr(owner, name) for name in getattr(vllm_names, table))
