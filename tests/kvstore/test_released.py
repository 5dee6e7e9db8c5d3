"""What a release has stored, every later one reads. Add to these stores, and never rewrite one."""

import shutil
from pathlib import Path

import pytest

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.engine import identity
from tests.deepseek_v41.support import TINY

STORES = Path(__file__).parents[1] / "data" / "stores"
PROMPT = list(range(10, 100))


def answer(store):
    tiers = {"directory": {"path": store}} if store else {}
    settings = {"swa_replay": "bounded", "swa_replay_tokens": 40, "kv_cache_tokens": 1024}
    # Which products are fastest depends on the CPU, and the choice is part of an entry's name.
    settings |= {"accelerator": "cpu", "backends": {"gemm": "reference"}, "max_num_seqs": 1}
    with LLM(TINY, plugins={"enabled": ["kvstore"], "kvstore": tiers}, **settings) as llm:
        [result] = llm.generate(PROMPT, SamplingParams(max_tokens=2, temperature=0))
    return result, llm.stats()


@pytest.mark.parametrize("name", ["v1"])
def test_a_stored_prompt_is_a_hit_in_another_version(name, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(identity, "version", lambda _: "99")
    # Fresh copies, since entries expire.
    store = shutil.copytree(STORES / name, tmp_path / name, copy_function=shutil.copyfile)
    result, stats = answer(store)
    assert (result.num_cached_tokens, stats["loaded_entries"]) == (48, 3 + 1), "pages and snapshot"
    assert result.outputs[0].token_ids == answer(None)[0].outputs[0].token_ids
