"""In float32, trained models give transformers' greedy tokens and log-probabilities."""

import json

import pytest
import torch
import transformers

from deepinfer_core import LLM, SamplingParams
from tests.models.support import assert_agrees
from tests.support import GRANITE, SMOLLM2, from_the_hub


@pytest.mark.slow(quick=r"SmolLM")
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
