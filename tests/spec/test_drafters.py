"""Each drafter against an independent account of what it should draft."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import Drafting, DraftPolicy, Settings, StartupError
from deepinfer_core.reference.platform import CpuPlatform
from deepinfer_spec.dspark import StagesDrafter
from deepinfer_spec.dspark_qwen3 import Qwen3DSparkDrafter
from deepinfer_spec.ngram import LONGEST_MATCH, NgramDrafter
from tests.deepseek_v41.support import CASES, EXACT, TINY, golden
from tests.spec.checkpoints import write_dspark
from tests.support.checkpoints import write_checkpoint

QWEN3_EXPECTED = Path(__file__).parents[1] / "data" / "dspark_qwen3" / "expected.safetensors"
GREEDY = SamplingParams(max_tokens=22, temperature=0, ignore_eos=True)
WATCHED = {"dtype": "float32", "enforce_eager": True, "batch_invariant": False}


def watch(monkeypatch, kind):
    """Return a dict that fills with drafts, logits and confidences, by the tokens before them."""
    seen, guess = {}, kind.guess

    def watched(drafter, drafting):
        logits = []

        def choose(slot, scores):
            logits.append(scores)
            return drafting.choose(slot, scores)

        token_ids, confidences = guess(drafter, replace(drafting, choose=choose))
        results = token_ids.cpu(), torch.stack(logits, dim=1).cpu(), confidences.cpu()
        for row, position, *result in zip(drafting.rows, drafting.positions, *results, strict=True):
            seen[tuple(drafting.history[row, : position + 1].tolist())] = result
        return token_ids, confidences

    monkeypatch.setattr(kind, "guess", watched)
    return seen


def compare(result, expected, row):
    token_ids, logits, confidences = result
    assert token_ids.tolist() == expected["draft_ids"][row].tolist()
    assert (confidences - expected["confidence"][row]).abs().max() < EXACT
    if row < len(expected["logits"]):
        assert (logits - expected["logits"][row]).abs().max() < EXACT


@pytest.mark.parametrize("verifies", [False, True], ids=["at-every-token", "verified"])
def test_dspark_from_deepseek_v41s_stages(start, accelerator, monkeypatch, verifies):
    seen, names = watch(monkeypatch, StagesDrafter), ["len5", "len33", "len300"]
    if not verifies:
        monkeypatch.setattr(DraftPolicy, "budget", lambda *_: 0)
    plugins, params = {"spec": {"schedule": "fixed"}}, GREEDY.model_copy(update={"max_tokens": 28})
    with start(TINY, accelerator, plugins, async_scheduling=False, **WATCHED) as llm:
        results = llm.generate([CASES[name]["prompt_ids"] for name in names], params)

    for name, result in zip(names, results, strict=True):
        greedy = CASES[name]["exact"]["greedy_ids"]
        assert result.outputs[0].token_ids[:20] == greedy
        stored = golden("dspark_exact").items()
        expected = {key.split(".")[1]: t for key, t in stored if key.startswith(f"{name}.")}
        texts = [tuple(result.prompt_token_ids + greedy[: row + 2]) for row in range(19)]
        rows = [row for row, text in enumerate(texts) if text in seen]
        for row in rows:
            compare(seen[texts[row]], expected, row)
        gains = [1 + verifies * int(expected["accepted"][row]) for row in rows]
        assert [row + gain for row, gain in zip(rows, gains, strict=True)][:-1] == rows[1:]
        assert 2 < len(rows) < 19 if verifies else len(rows) == 19


def test_dspark_drafts_the_same_in_parts(start, monkeypatch):
    guess, compared = StagesDrafter.guess, []

    def both_ways(drafter, drafting):
        def choose(slot, scores, part):
            compared.append(len(scores))
            return drafting.choose(slot, scores, part)

        whole = guess(drafter, drafting)
        with monkeypatch.context() as patched:
            patched.setattr("deepinfer_v41.dspark.MAX_LOGIT_ROWS", 2 * drafter.max_drafts)
            if len(drafting.rows) > 2:
                assert all(
                    map(torch.equal, guess(drafter, replace(drafting, choose=choose)), whole)
                )
        return whole

    monkeypatch.setattr(StagesDrafter, "guess", both_ways)
    params = [SamplingParams(max_tokens=6, seed=seed, ignore_eos=True) for seed in range(3)]
    with start(TINY, plugins={"spec": {"schedule": "fixed"}}, dtype="float32") as llm:
        llm.generate([[5, 6], [7], [8, 9, 10]], params)
    assert set(compared) == {1, 2}


def test_dspark_for_qwen3(start, accelerator, qwen3, dspark, monkeypatch):
    seen, expected = watch(monkeypatch, Qwen3DSparkDrafter), load_file(QWEN3_EXPECTED)
    prompt = expected["prompt_ids"].tolist()
    plugins = {"spec": {"model": str(dspark), "max_draft_tokens": 7, "schedule": "fixed"}}
    with start(qwen3, accelerator, plugins, max_num_batched_tokens=32, **WATCHED) as llm:
        _, result = llm.generate([[5, 6], prompt], GREEDY)
    for row in range(8):
        compare(seen[tuple(prompt + result.outputs[0].token_ids[: row + 1])], expected, row)


def test_a_checkpoint_may_lack_both_heads(start, qwen3, tmp_path):
    plain = write_dspark(tmp_path, qwen3, markov_rank=0, enable_confidence_head=False, block_size=3)
    with start(qwen3, plugins={"spec": {"model": str(plain), "schedule": "fixed"}}) as llm:
        llm.generate([1], GREEDY)
        assert 2 * llm.stats()["steps"] < llm.stats()["drafted_tokens"] < 3 * llm.stats()["steps"]


def quote(tokens, count):
    """Return the length of the longest and latest match, and what it drafts."""

    def length(end):
        pairs = zip(tokens[:end][::-1], tokens[::-1][:LONGEST_MATCH], strict=False)
        return [*(a == b >= 0 for a, b in pairs), False].index(False)

    longest, end = max(((length(end), end) for end in range(1, len(tokens))), default=(0, 0))
    extended = list(tokens)
    for index in range(end, end + count):
        extended.append(extended[index])
    return longest, extended[len(tokens) :]


@given(st.lists(st.lists(st.integers(-1, 2), min_size=1, max_size=40), min_size=1, max_size=3))
def test_ngram_quotes_the_longest_and_latest_match(sequences):
    context = SimpleNamespace(build=SimpleNamespace(platform=CpuPlatform(Settings())))
    history = torch.tensor([(tokens * 48)[:48] for tokens in sequences], dtype=torch.int32)
    rows, positions = torch.arange(len(sequences)), torch.tensor([len(t) - 1 for t in sequences])
    drafting = Drafting(history[rows, positions], rows, positions, history, {}, None, None)
    token_ids, confidences = NgramDrafter(context, 5, True).guess(drafting)

    lengths = []
    for tokens, drafts in zip(sequences, token_ids.tolist(), strict=True):
        length, expected = quote(tokens, 5)
        lengths.append(length)
        assert not length or drafts == expected
    lengths, first = torch.tensor(lengths), confidences[:, 0]
    assert torch.equal(lengths[:, None] < lengths, first[:, None] < first)
    assert torch.equal(lengths == 0, first == -torch.inf)


def test_only_a_checkpoint_with_stages_speculates_unasked(qwen3):
    with LLM(TINY, accelerator="cpu", dtype="float32", max_num_seqs=2) as llm:
        llm.generate([5, 6], GREEDY.model_copy(update={"max_tokens": 6}))
        assert llm.stats()["drafted_tokens"] > 0
    program = (
        f"import sys, deepinfer_core; deepinfer_core.LLM({str(qwen3)!r}, accelerator='cpu');"
        "print(*sorted(name for name in sys.modules if name.startswith('deepinfer_spec.')))"
    )
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert loaded.stdout.split() == [b"deepinfer_spec.plugin"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"method": "dspark"}, "no draft stages"),
        ({"method": "draft_model"}, "needs `model`"),
        ({"method": "ngram", "model": "dspark"}, "uses no `model`"),
        ({"method": "ngram", "max_draft_tokens": 0}, "max_draft_tokens"),
        ({"model": "dspark", "max_draft_tokens": 8}, "block has 7"),
        ({"model": "qwen3"}, 'method = "draft_model"'),
        ({"method": "draft_model", "model": "wide"}, "share a tokenizer"),
        ({"method": "draft_model", "model": "tiny_moe"}, "needs experts"),
    ],
)
def test_a_table_that_cannot_work_is_refused(request, qwen3, tmp_path, table, message):
    if table.get("model") == "wide":
        table = table | {
            "model": str(write_checkpoint(tmp_path, "LlamaForCausalLM", vocab_size=400))
        }
    elif "model" in table:
        table = table | {"model": str(request.getfixturevalue(table["model"]))}
    with pytest.raises(StartupError, match=message):
        LLM(qwen3, accelerator="cpu", plugins={"spec": table})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_target_layers": 36}, "num_hidden_layers is 36, not 4"),
        ({"target_layer_ids": [0, 3]}, "before the model's last layer"),
        ({"markov_head_type": "rnn"}, "markov_head_type"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_type"),
        ({"mask_token_id": 300}, "mask_token_id"),
    ],
)
def test_a_dspark_checkpoint_that_does_not_fit_is_refused(qwen3, dspark, tmp_path, change, message):
    config = json.loads((dspark / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(StartupError, match=message):
        LLM(qwen3, accelerator="cpu", plugins={"spec": {"model": str(tmp_path)}})


def test_the_drafter_in_the_first_releases_manual(install_plugin, scripted, accelerator):
    manual = (Path(__file__).parents[1] / "data/release_0_1/examples/speculation.md").read_text()
    install_plugin("repeat", "repeat_drafter", manual.split("```python")[-1].split("```")[0])
    with LLM(scripted("aaaaaaab"), accelerator=accelerator) as llm:
        assert llm.generate([0], SamplingParams(temperature=0))[0].outputs[0].text == "aaaaaaab"
        assert llm.stats()["accepted_tokens"] >= 4
