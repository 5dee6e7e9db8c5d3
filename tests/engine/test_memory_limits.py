"""What would run out of memory is refused with its numbers."""

from types import SimpleNamespace

import pytest
import torch

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import Memory, StartupError, StateSpec
from deepinfer_core.engine.startup import profile_run, sizing
from deepinfer_core.reference.platform import CpuPlatform
from tests.support.checkpoints import write_checkpoint


def test_too_many_prompt_log_probabilities_fail_only_their_request(tmp_path):
    folder = write_checkpoint(tmp_path, "LlamaForCausalLM", vocab_size=60_000)
    params = SamplingParams(max_tokens=1, prompt_logprobs=-1)
    with LLM(folder, accelerator="cpu") as llm:
        long, short = llm.generate([[7] * 900, [7, 8]], params)
    assert "60,000 values at each of 900 tokens" in long.error
    assert len(short.prompt_logprobs[1]) == 60_000


@pytest.mark.parametrize(
    ("cache", "step"), [(None, "1,024 tokens and 64 sequences"), (32, "32 tokens and 2 sequences")]
)
def test_a_device_too_full_for_one_step_says_what_to_lower(tiny_llama, monkeypatch, cache, step):
    def out_of_memory(platform, work):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(CpuPlatform, "default_kv_cache_tokens", None)
    monkeypatch.setattr(CpuPlatform, "peak_memory", out_of_memory)
    with pytest.raises(StartupError, match=f"step of {step}; lower max_num_batched_tokens"):
        LLM(tiny_llama, accelerator="cpu", kv_cache_tokens=cache)


@pytest.fixture
def device(monkeypatch):
    """Make the CPU be sized as a GPU is, with 64 MiB free. Set `scratch` to what a step takes."""
    device = SimpleNamespace(scratch=0)

    def peak_memory(platform, work):
        work()
        return device.scratch

    monkeypatch.setattr(CpuPlatform, "default_kv_cache_tokens", None)
    monkeypatch.setattr(CpuPlatform, "memory", lambda platform: Memory(64 << 20, 64 << 20))
    monkeypatch.setattr(CpuPlatform, "peak_memory", peak_memory)
    return device


def test_a_given_cache_must_leave_room_for_a_step(tiny_llama, start, device):
    assert start(tiny_llama, kv_cache_tokens=256).engine.settings.kv_cache_tokens == 256
    device.scratch = 32 << 20
    with pytest.raises(StartupError, match="and a step there is room for 0 tokens; lower kv_cache"):
        start(tiny_llama, kv_cache_tokens=256)


def test_the_cache_leaves_room_for_long_contexts(tiny_llama, start, device, monkeypatch):
    def pages(reserve):
        monkeypatch.setattr(profile_run, "CONTEXT_SCRATCH_BYTES", reserve)
        limits = {"kv_cache_tokens": None, "max_num_seqs": 256, "max_num_batched_tokens": 1024}
        return start(tiny_llama, **limits).stats()["total_pages"]

    # Scores for all of this model's positions take 4 MiB, so no more than that is kept.
    assert pages(0) > pages(1 << 20) > pages(4 << 20) == pages(512 << 20)


@pytest.mark.parametrize(
    ("token_kib", "sequence_mib", "length", "free_gib", "expected"),
    [
        (144, 0, 40_960, 70, 1024),  # Qwen3-4B on 80 GB.
        (128, 0, 131_072, 7, 128),  # Llama-3.1-8B on 24 GB: the cache would hold no more.
        (1, 0, 4 << 20, 70, 512),  # The history of each sequence takes 16 MiB.
        (1, 3, 1 << 20, 22, 256),  # Windows and their snapshots, as in DeepSeek-V4.1.
        (1, 500, 4096, 10, 64),
    ],
)
def test_the_default_number_of_sequences_follows_the_model_and_the_memory(
    token_kib, sequence_mib, length, free_gib, expected
):
    state = {
        "pages": StateSpec((64, token_kib << 10), torch.uint8),
        "ring": StateSpec((sequence_mib << 20,), torch.uint8, paged=False),
    }
    model = SimpleNamespace(page_size=64, state=state)
    assert sizing.default_max_num_seqs(model, length, free_gib << 30, 1024) == expected


@pytest.mark.parametrize(("free_gib", "expected"), [(200, 1024), (60, 512), (4, 24), (0, 1)])
def test_recurrent_state_takes_most_of_the_memory(free_gib, expected):
    state = {"matrices": StateSpec((72 << 20,), torch.uint8, paged=False, recurrent=True)}
    model = SimpleNamespace(page_size=64, state=state)
    assert sizing.default_max_num_seqs(model, 4096, free_gib << 30, 1024) == expected


def test_start_up_takes_that_default_unless_told(tiny_llama, start, device, monkeypatch):
    monkeypatch.setattr(CpuPlatform, "default_max_num_seqs", 1024)
    assert start(tiny_llama).engine.settings.max_num_seqs == 64
    assert start(tiny_llama, max_num_seqs=200).engine.settings.max_num_seqs == 200
    monkeypatch.setattr(CpuPlatform, "memory", lambda platform: Memory(1 << 30, 1 << 30))
    assert start(tiny_llama).engine.settings.max_num_seqs == 1024
