"""The division of memory, the refusals, and what a user is told."""

import gc
import json
import logging
import weakref
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from deepinfer_core import SamplingParams
from deepinfer_core.api import Footprint, Memory, Settings, SettingsError, StartupError
from deepinfer_core.cli import main
from deepinfer_core.engine.startup import large_steps, profile_run, sizing
from deepinfer_core.loader import progress
from deepinfer_core.loader.checkpoint import Checkpoint
from deepinfer_core.reference import host
from deepinfer_offload.plan import plan
from tests.deepseek_v41.support import TINY
from tests.offload.linked import Linked
from tests.offload.support import EXPERT_GB, start
from tests.support.checkpoints import write_checkpoint

GB = 1e9
ONE_TOKEN = SamplingParams(max_tokens=1)
V41 = Footprint(dense=11.5 * GB, experts=296 * GB, layer=7.2 * GB, tables=203 * GB)
QWEN3_30B = Footprint(dense=3.1 * GB, experts=58 * GB, layer=1.2 * GB, tables=0)


def planned(footprint, total, host=1000, **settings):
    gpu = SimpleNamespace(default_kv_cache_tokens=None, has_own_memory=True, host_link=True)
    gpu.memory = lambda: Memory(total * GB, (total - 1) * GB)
    target = SimpleNamespace(settings=Settings(**settings), platform=gpu, ranks=None)
    with patch("deepinfer_offload.plan.host_memory", lambda: Memory(host * GB, host * GB)):
        return plan(target, footprint)


def on_device(found):
    return (found.residency.resident + found.residency.slots) / GB


def test_a_model_that_fits_stays_resident():
    assert planned(QWEN3_30B, 80).objection == "all the experts fit"
    assert planned(QWEN3_30B, 80, resident_experts_gb=60).objection


def test_the_setting_is_the_most_and_counts_the_slots():
    found = planned(QWEN3_30B, 80, resident_experts_gb=20)
    assert on_device(found) == pytest.approx(20) and found.slots == 2
    assert found.residency.resident + found.residency.locked == QWEN3_30B.experts
    assert on_device(planned(V41, 150, resident_experts_gb=1000)) < 0.9 * 150 - 11.5


def test_few_sequences_leave_more_to_the_experts():
    batch, alone = planned(V41, 150), planned(V41, 150, max_num_seqs=1)
    assert 35 < on_device(batch) < 40 and 110 < on_device(alone) < 115
    assert (batch.slots, alone.slots) == (2, 1)


@pytest.mark.parametrize(("host", "locked"), [(1000, 274), (512, 237), (384, 274), (256, 238)])
def test_a_smaller_host_gets_fewer_experts_and_keeps_the_tables_if_it_can(host, locked):
    assert planned(V41, 150, host).residency.locked / GB == pytest.approx(locked, abs=1.5)


@pytest.mark.parametrize(("on_device", "kept"), [(51.4, [0, 96]), (199.4, [96, 384])])
def test_layers_that_prompts_skip_are_the_first_to_stay(on_device, kept):
    found = planned(replace(V41, skipped=148 * GB), 300, resident_experts_gb=on_device)
    assert [found.resident(384, skipped) for skipped in (False, True)] == kept


def test_a_small_device_keeps_room_for_a_step():
    assert on_device(planned(QWEN3_30B, 24, max_num_seqs=1)) < 0.9 * 24 - 3.1 - 8


def test_a_device_without_room_to_load_a_layer_is_left_to_the_usual_refusal():
    assert planned(V41, 40).slots == 1
    assert "do not fit" in planned(V41, 32).objection


def test_experts_that_do_not_fit_need_no_setting(moe, monkeypatch, caplog):
    monkeypatch.setattr(Linked, "total", 1_600_000)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    caplog.set_level(logging.INFO, "deepinfer")
    with start(moe, "linked", kv_cache_tokens=64, max_model_len=64, enforce_eager=True) as llm:
        assert llm.stats()["streamed_experts"]
    assert "stay in page-locked host memory, and pass through 0.2 MB of slots" in caplog.text
    assert "loading weights: 100%" in caplog.text


def test_an_engine_that_streams_takes_larger_steps(tiny_moe, monkeypatch):
    monkeypatch.setattr(Linked, "peak_memory", lambda *_: 1 << 20)
    monkeypatch.setattr(profile_run, "CONTEXT_SCRATCH_BYTES", 0)

    def limits(**settings):
        open_limits = dict.fromkeys(["max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"])
        with start(tiny_moe, "linked", **open_limits | settings) as llm:
            return llm.engine.settings.max_num_seqs, llm.engine.settings.max_num_batched_tokens

    assert limits() == (4, 256)
    sequences, tokens = limits(resident_experts_gb=0)
    assert tokens > 45_000 and 0.85 * Linked.total > sequences * 256 * 1024 > 0.4 * Linked.total
    assert limits(resident_experts_gb=0, max_num_seqs=3, max_num_batched_tokens=99) == (3, 99)


def test_larger_steps_leave_one_sequence_its_context(tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "step_bytes", lambda _, c, __: 4096 * c.max_num_batched_tokens)
    write_checkpoint(tmp_path, "Qwen3MoeForCausalLM", max_position_embeddings=65_536)
    limits = dict.fromkeys(["max_num_batched_tokens", "kv_cache_tokens", "max_model_len"])
    with start(tmp_path, "linked", resident_experts_gb=0, max_num_seqs=1, **limits) as llm:
        settings = llm.engine.settings
        assert settings.max_model_len == 65_536 and settings.max_num_batched_tokens > 16_384


def test_start_up_measures_its_steps_without_sweeping(moe):
    with start(moe, "linked", resident_experts_gb=0) as llm:
        link = llm.engine.platform.host_link
        assert link.gathered_rows and not link.landed


def test_a_step_of_many_sequences_is_no_graph(moe, monkeypatch):
    monkeypatch.setattr(large_steps, "MAX_GRAPH_SEQUENCES", 2)
    six_tokens = SamplingParams(max_tokens=6, ignore_eos=True)
    with start(moe, "linked", resident_experts_gb=0) as llm:
        llm.generate([[1], [2], [3]], six_tokens)
        assert llm.stats()["graph_replays"] == llm.stats()["graph_misses"] == 0
        llm.generate([[1], [2]], six_tokens)
        assert llm.stats()["graph_replays"]


@pytest.mark.parametrize("max_model_len", [None, 1000])
def test_larger_steps_leave_a_windowed_model_its_context(tmp_path, monkeypatch, max_model_len):
    monkeypatch.setattr(Linked, "peak_memory", lambda *_: 1 << 20)
    monkeypatch.setattr(profile_run, "CONTEXT_SCRATCH_BYTES", 0)
    write_checkpoint(tmp_path, "Qwen3MoeForCausalLM", use_sliding_window=True, sliding_window=20)
    limits = dict.fromkeys(["max_num_batched_tokens", "kv_cache_tokens"])
    limits |= {"max_num_seqs": 1, "max_model_len": max_model_len}
    with start(tmp_path, "linked", resident_experts_gb=0, **limits) as llm:
        assert llm.engine.settings.max_num_batched_tokens > 1024
        assert llm.engine.input_processor.capacity.max_length == (max_model_len or 1024)


@pytest.fixture
def small_container(tmp_path, monkeypatch):
    (tmp_path / "memberships").write_text("0::/\n")
    (tmp_path / "memory.max").write_text(str(3 * 10**9))
    (tmp_path / "memory.current").write_text(str(10**9))
    monkeypatch.setattr(host, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)


def test_a_containers_limit_is_heeded_before_any_weight_is_fetched(
    moe, small_container, monkeypatch
):
    monkeypatch.delattr(Checkpoint, "weights")
    with pytest.raises(StartupError, match=r"2\.0 GB is free of the 3\.0 GB that this process"):
        start(moe, "linked", resident_experts_gb=0)


def test_layers_share_buffers_only_with_dummy_weights(moe):
    pool = {"offload": {"pool_gb": 6 * EXPERT_GB}}
    with pytest.raises(SettingsError, match="dummy"):
        start(moe, "linked", pool, resident_experts_gb=0)
    with start(moe, "linked", pool, resident_experts_gb=0, load_format="dummy") as llm:
        llm.generate(list(range(60)), ONE_TOKEN)
        link = llm.engine.platform.host_link
        sources = {source.data_ptr() for copy in link.landed for _, source in copy.pairs}
        assert len(link.landed) >= 5 and len(sources) == 2 * 2  # Two tensors, two slots.


def run(capfd, command, folder, accelerator, *flags):
    enabled = "--set=plugins.enabled=linked"
    assert not main([command, f"-m{folder}", f"--accelerator={accelerator}", enabled, *flags])
    return capfd.readouterr().out


def test_plugins_says_what_a_model_needs(moe, small_container, bare_environment, tmp_path, capfd):
    (tmp_path / "config.json").write_bytes((moe / "config.json").read_bytes())
    flags = "linked", "--resident-experts-gb=0"
    needs = json.loads(run(capfd, "plugins", tmp_path, *flags, "--json"))["needs"]
    assert needs["locked_experts"] == round(30 * EXPERT_GB * GB) and needs["host_free"] == 2 * GB
    assert needs["disk"] == pytest.approx((moe / "model.safetensors").stat().st_size / 2, rel=0.01)
    assert "does not fit" in needs["refusal"]
    assert "1.1 MB for experts" in run(capfd, "plugins", tmp_path, *flags)


def test_plugins_counts_the_host_memory_of_every_rank(moe, small_container, tmp_path, capfd):
    """Each needs 2 GB to spare."""

    def refusal(ranks):
        flags = "--resident-experts-gb=0", f"--data-parallel-size={ranks}", "--json"
        return json.loads(run(capfd, "plugins", moe, "linked", *flags))["needs"]["refusal"]

    (tmp_path / "memory.max").write_text(str(4 * 10**9))
    assert refusal(1) is None and "with 4.0 GB to spare" in refusal(2)


def test_verify_draws_the_setting(tiny_moe, bare_environment, capfd):
    *_, ran, _ = run(capfd, "verify", tiny_moe, "cpu", "--draws=1").splitlines()
    assert "streamed experts" in ran


def test_the_benchmark_counts_what_crosses_the_link(bare_environment, capfd):
    flags = "--resident-experts-gb=0", "--max-num-seqs=4", "--context=12", "--steps=1"
    cases = "decode", "dspark", "short-prompts"
    arguments = "host-experts", *cases, f"-m{TINY}", "--accelerator=linked", *flags
    assert not main(["bench", *arguments, "--max-num-batched-tokens=16"])
    engine, plain, drafted, prompts = map(json.loads, capfd.readouterr().out.splitlines())
    assert (plain["drafts_per_step"], drafted["drafts_per_step"]) == (0, 3)
    assert engine["link_gb_per_s"] and plain["streamed_experts_per_step"]
    assert prompts["tokens_per_step"] == 16


def test_closing_frees_the_host_memory_at_once(moe):
    gc.disable()
    try:
        with start(moe, "linked", resident_experts_gb=0, enforce_eager=True) as llm:
            llm.generate(list(range(60)), ONE_TOKEN)
            link = llm.engine.platform.host_link
            buffer = weakref.ref(link.landed[0].pairs[0][1])
            link.landed.clear()
            assert buffer() is not None
        assert buffer() is None and llm.stats()["streamed_experts"]
    finally:
        gc.enable()
