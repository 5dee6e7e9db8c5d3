"""What is particular to models with recurrent state. `test_families.py` has the common features."""

import json
import re
from dataclasses import replace
from functools import partial

import pytest
from safetensors.torch import save_file

from deepinfer_core import SamplingParams
from deepinfer_core.api import Memory, SettingsError, StartupError
from deepinfer_core.distributed.context_attention import SplitAttention
from deepinfer_core.engine.device import kv_cache
from deepinfer_core.reference.platform import CpuPlatform
from tests.models.families import FAMILIES
from tests.models.support import assert_agrees
from tests.parallel import support
from tests.parallel.support import outputs, params, ranks_as_threads, tokens
from tests.quant.writers import fp8

start = partial(support.start, max_model_len=128)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {name: tmp_path_factory.mktemp(name) for name in ("qwen3_next", "qwen3_5")}
    for name, folder in made.items():
        FAMILIES[name].write(folder)
    return made


@pytest.fixture(scope="module")
def uncached(folders):
    with start(folders["qwen3_next"], enable_prefix_caching=False) as llm:
        yield llm


@pytest.mark.parametrize("large", [1, 1 << 30], ids=["item by item", "gathered"])
def test_rollout_groups_behind_a_few_shot_prefix(folders, uncached, monkeypatch, large):
    monkeypatch.setattr(kv_cache, "LARGE_BYTES", large)
    prompts = [tokens(35) + tokens(15, seed) for seed in (1, 2, 3)]
    with start(folders["qwen3_next"], max_num_seqs=8) as llm:
        results = llm.generate(prompts, params(2, n=2))
        # The second prompt finds where the prompts part, and each sibling begins at position 48.
        assert llm.stats()["cached_tokens"] == 32 + 3 * 48
    assert outputs(results) == outputs(uncached.generate(prompts, params(2, n=2)))


def test_a_second_turn_rolls_back_a_snapshot_that_drafts_ran_past(folders, uncached):
    """The drafter has recurrent state too, which runs ahead of the model's."""
    drafter = {"spec": {"method": "draft_model", "model": str(folders["qwen3_5"])}}
    drafter["spec"] |= {"max_draft_tokens": 3, "schedule": "fixed"}
    with start(folders["qwen3_next"], drafter) as llm:
        [first] = llm.generate(tokens(10), params(12))
        turn = tokens(10) + first.outputs[0].token_ids[:7] + tokens(4, seed=1)
        [second] = llm.generate(turn, params(3))
        stats = llm.stats()
    assert second.num_cached_tokens == 16 and stats["accepted_tokens"] < stats["drafted_tokens"]
    expected = uncached.generate([tokens(10), turn], [params(12), params(3)])
    assert outputs([first, second]) == outputs(expected)


def test_tensor_parallelism_halves_the_state_and_keeps_the_bits(folders):
    def run(**ranks):
        with ranks_as_threads(), start(folders["qwen3_5"], **ranks) as llm:
            cache = (llm.engine._worker.engine if ranks else llm.engine)._runner.kv_cache
            answers = outputs(llm.generate(tokens(20), params(3, prompt_logprobs=1)))
            return answers, cache.tensors["recurrent.matrices"][0].nbytes + cache.paged.item_bytes

    (expected, whole), (answers, share) = run(), run(tensor_parallel_size=2)
    assert answers == expected and share == whole / 2


def test_context_parallelism_is_refused():
    with pytest.raises(SettingsError, match=r"context_parallel_size: .* linear attention"):
        SplitAttention(None).delta_rule(None)


def test_the_state_limits_the_default_number_of_sequences(folders, monkeypatch):
    monkeypatch.setattr(CpuPlatform, "memory", lambda _: Memory(8 << 20, 8 << 20))
    with start(folders["qwen3_5"], max_num_seqs=None) as llm:
        state = llm.engine._runner.kv_cache.per_sequence.tensors
        assert 1 < llm.engine.settings.max_num_seqs < CpuPlatform.default_max_num_seqs
        assert sum(tensor.nbytes for tensor in state) < 2 << 20


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layer_types": ["linear_attention"] * 2}, "no full_attention layer"),
        ({"layer_types": ["full_attention"]}, "num_hidden_layers entries"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ({"linear_num_value_heads": 5}, "must divide linear_num_value_heads"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
    ],
)
def test_other_maths_is_refused(folders, change, cause):
    with pytest.raises(StartupError, match=cause):
        start(folders["qwen3_next"], hf_overrides=change)


def test_a_multimodal_checkpoint_drafts(folders, tmp_path):
    """All of Qwen3.5's releases are such, and have their vocabulary's size in `text_config`."""
    FAMILIES["qwen3_5-vision"].write(tmp_path)
    drafter = {"spec": {"method": "draft_model", "model": str(tmp_path), "schedule": "fixed"}}
    with start(folders["qwen3_5"], drafter) as llm:
        outputs(llm.generate(tokens(5), params(4)))
        assert llm.stats()["drafted_tokens"]


@pytest.mark.parametrize("quantised", [False, True], ids=["stacked experts", "fp8"])
def test_the_layout_of_the_releases(tmp_path, quantised):
    """They hold a vision tower and a drafting layer. In FP8 each expert has its own tensors."""
    family = FAMILIES["qwen3_5_moe-vision"]
    text = family.config["text_config"] | {"moe_intermediate_size": 32}
    oracle = replace(family, config=family.config | {"text_config": text}).write(tmp_path)
    for file in tmp_path.glob("model*.safetensors*"):
        file.unlink()
    tensors, stored, spared = oracle.state_dict(), {}, ["lm_head"]
    for key in [key for key in tensors if quantised and ".experts." in key]:
        name, _, kind = key.rpartition(".")
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else ("down_proj",)
        for expert, matrix in enumerate(tensors.pop(key)):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{name}.{expert}.{part}.weight"] = rows
    for key, values in tensors.items():
        name = key.removesuffix(".weight")
        if quantised and re.search(r"language_model.*(_proj|_qkv|_z)$", name):
            parts, exact = fp8((32, 32), "weight_scale_inv")(*values.shape)
            stored |= {name + end: part for end, part in parts.items()}
            values.copy_(exact)
        else:
            stored[key] = values.clone()
            spared.append(name)
    stored |= {f"mtp.{name}.weight": tensors["lm_head.weight"].clone() for name in ("fc", "norm")}
    save_file(stored, tmp_path / "model.safetensors")
    if quantised:
        config = json.loads((tmp_path / "config.json").read_text())
        method = {"quant_method": "fp8", "weight_block_size": [32, 32]}
        config["quantization_config"] = method | {"modules_to_not_convert": spared}
        (tmp_path / "config.json").write_text(json.dumps(config))

    greedy = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, prompt_logprobs=0)
    with start(tmp_path, dtype="float32") as llm:
        assert_agrees(oracle, llm.generate(tokens(20), greedy))
