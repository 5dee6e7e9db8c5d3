"""`kv_cache_dtype="fp8"`: a byte for each key and value, with one answer all the same."""

import pytest
import torch

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import Settings, SettingsError
from deepinfer_core.loader import identify_model
from tests.support.checkpoints import write_checkpoint

PROMPT = list(range(70))
PARAMS = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, prompt_logprobs=0)
SMALL = {"accelerator": "cpu", "max_num_seqs": 2, "kv_cache_tokens": 256, "batch_invariant": True}


def scores(folder, **settings):
    with LLM(folder, **SMALL | settings) as llm:
        [result] = llm.generate(PROMPT, PARAMS)
        nbytes = sum(tensor.nbytes for tensor in llm.engine._runner.kv_cache.tensors.values())
    of_prompt = [at[token] for token, at in enumerate(result.prompt_logprobs) if at]
    return torch.tensor(of_prompt + result.outputs[0].token_logprobs[:1]), nbytes


def test_it_shrinks_the_cache_and_moves_the_scores_a_little(tiny_llama):
    (exact, full), (rounded, small) = scores(tiny_llama), scores(tiny_llama, kv_cache_dtype="fp8")
    assert 4 * small == full
    assert 0 < (rounded - exact).abs().mean() < 0.1 * exact.std()
    assert torch.equal(
        scores(tiny_llama, kv_cache_dtype="fp8", max_num_batched_tokens=9)[0], rounded
    )


def test_it_is_part_of_a_models_identity(tiny_llama):
    plain, rounded = (Settings(model=str(tiny_llama), kv_cache_dtype=d) for d in ("auto", "fp8"))
    assert identify_model(plain) != identify_model(rounded)


def test_a_latent_cache_is_refused(tmp_path):
    write_checkpoint(
        tmp_path,
        "DeepseekV3ForCausalLM",
        num_key_value_heads=6,
        head_dim=None,
        kv_lora_rank=16,
        q_lora_rank=16,
    )
    with pytest.raises(SettingsError, match="kv_cache_dtype"):
        LLM(tmp_path, kv_cache_dtype="fp8", **SMALL)
