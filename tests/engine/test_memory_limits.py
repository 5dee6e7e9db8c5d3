"""What would run out of memory is refused with its numbers."""

import pytest
import torch

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import StartupError
from deepinfer_core.reference.platform import CpuPlatform
from tests.support.checkpoints import write_checkpoint


def test_too_many_prompt_log_probabilities_fail_only_their_request(tmp_path):
    folder = write_checkpoint(tmp_path, "LlamaForCausalLM", vocab_size=60_000)
    params = SamplingParams(max_tokens=1, prompt_logprobs=-1)
    with LLM(folder, accelerator="cpu") as llm:
        long, short = llm.generate([[7] * 900, [7, 8]], params)
    assert "60,000 values at each of 900 tokens" in long.error
    assert len(short.prompt_logprobs[1]) == 60_000


def test_a_device_too_full_for_one_step_says_what_to_lower(tiny_llama, monkeypatch):
    def out_of_memory(platform, work):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(CpuPlatform, "default_kv_cache_tokens", None)
    monkeypatch.setattr(CpuPlatform, "peak_memory", out_of_memory)
    with pytest.raises(StartupError, match=r"step of 1,024 tokens.*max_num_batched_tokens"):
        LLM(tiny_llama, accelerator="cpu")
