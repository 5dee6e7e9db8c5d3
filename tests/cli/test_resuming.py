"""Exit 0 means that the file at that path answers this input, with this model and these flags."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from deepinfer_core.api import Result
from deepinfer_v41.architecture import DeepseekV41
from tests.cli import parrot

IN, OUT = Path("in.jsonl"), Path("out.jsonl")
RELEASED = Path(__file__).parents[1] / "data" / "batch_output_1"
ROWS = [{"custom_id": f"r{i}", "prompt": f"prompt {i}"} for i in range(4)]
CHAT = {"custom_id": "chat", "messages": [{"role": "user", "content": "Hi"}]}


def texts(done):
    return {key: body["choices"][0]["text"] for key, body in done.bodies.items()}


def assert_refused(batch, rows, flags, cause):
    before = OUT.read_bytes()
    done = batch(rows, *flags)
    assert done.status == 2 and cause in done.err, done.err
    assert OUT.read_bytes() == before


@pytest.mark.parametrize("rest", [[], ROWS[2:]], ids=["complete", "unfinished"])
@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("--max-tokens 2", "", "max_tokens (--max-tokens) 2, which is now unset"),
        ("--max-tokens 2", "--max-tokens 3", "max_tokens (--max-tokens) 2, which is now 3"),
        ("--json-schema a.json", "", "json_schema (--json-schema)"),
        ("--json-schema a.json", "--json-schema b.json", "other content in json_schema"),
        ("", "--temperature 0", "temperature unset, which is now 0.0"),
        ("--seed 1", "--seed 2", "seed 1, which is now 2"),
        ("--stop a", "--stop b", 'stop ["a"], which is now ["b"]'),
        ("", "--chat", "chat unset, which is now true"),
        ("--system a", "--system b", "other content in system"),
        ("", "--return-token-ids", "return_token_ids"),
        ("", "--dtype bfloat16", 'dtype "float32", which is now "bfloat16"'),
        ("--dtype bfloat16", "", 'dtype "bfloat16", which is now "float32"'),
        ("--batch-invariant", "", "batch_invariant (--batch-invariant) true"),
        ("", "--swa-replay bounded", "swa_replay"),
        ("--swa-replay bounded", "", "swa_replay"),
        ("", "--set backends.gemm=other", "backends.gemm"),
        ("--regex a", "--regex a --set plugins.structured.max_whitespace=0", "max_whitespace"),
        ("", "--set plugins.unknown.key=secret", "plugins.unknown.key"),
        ("", "--max-model-len 12", "has 16 tokens, and max_model_len"),
        ("-m one", "-m other", "other weights"),
    ],
)
def test_a_rerun_that_would_mix_two_kinds_of_answer_is_refused(
    batch, parrots, first, second, cause, rest
):
    Path("a.json").write_text('{"properties": {"a": {}, "b": {}}}')
    Path("b.json").write_text('{"properties": {"b": {}, "a": {}}}')
    assert batch(ROWS[:2], *first.split()).status == 0
    assert_refused(batch, ROWS[:2] + rest, second.split(), cause)
    # Only what a setting's automatic value is has to wait for the model.
    assert len(parrots) == 1 or (not second and first.startswith(("--dtype", "--batch", "--swa")))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("--max-num-seqs 1", "--max-num-seqs 9 --max-num-batched-tokens 99 --enforce-eager"),
        ("-m here/model", "-m there/model"),
        ("", "--dtype float32 --temperature 1 --swa-replay exact"),
        ("--dtype float32", ""),
        ("--swa-replay off", ""),
        ("--max-model-len 100", "--max-model-len 50 --kv-cache-tokens 64"),
        ("--top-k 5", "--top-k 6"),  # Each row has its own.
        ("", "--set plugins.spec.method=ngram --set plugins.structured.max_whitespace=0"),
        ("--set plugins.x.n=1", "--config x.toml"),
    ],
)
def test_a_rerun_that_cannot_change_an_answer_resumes(batch, parrots, first, second):
    Path("x.toml").write_text("plugins.x.n = 1")
    rows = [row | {"top_k": 3} for row in ROWS]
    assert batch(rows[:2], *first.split()).status == 0
    kept = OUT.read_bytes()
    assert len(batch(rows, *second.split()).bodies) == 4
    assert OUT.read_bytes().startswith(kept) and parrots[1].submitted == 2


def test_a_setting_that_follows_the_checkpoint_is_compared_once_it_is_known(
    batch, parrots, monkeypatch
):
    def load_engine(settings):
        return parrot.Parrot(settings.model_copy(update={"quantize_attention_output": False}))

    monkeypatch.setattr(sys.modules[parrot.STARTUP], "load_engine", load_engine)
    assert batch(ROWS[:1]).status == 0
    assert batch(ROWS[:2], "--no-quantize-attention-output").status == 0
    assert batch(ROWS[:3]).status == 0
    assert_refused(batch, ROWS, ["--quantize-attention-output"], "quantize_attention_output")


def test_the_settings_of_another_model_do_not_count(batch, parrots, monkeypatch):
    assert DeepseekV41.__name__ == type(parrot.Parrot.architecture).__name__
    another = SimpleNamespace(**vars(parrot.Parrot.architecture))
    monkeypatch.setattr(parrot.Parrot, "architecture", another)
    assert batch(ROWS[:1], "--swa-replay", "bounded").status == 0
    assert batch(ROWS[:2], "--swa-replay-tokens", "9", "--no-quantize-attention-output").status == 0
    assert batch(ROWS[:3]).status == 0


def test_a_plugins_options_are_recorded_only_as_digests(batch, parrots):
    batch(ROWS, "--set", "plugins.unknown.key=secret")
    assert "plugins.unknown.key" in OUT.read_text() and "secret" not in OUT.read_text()


def test_a_complete_job_needs_no_model(batch, parrots):
    rows = [*ROWS, {"custom_id": "bad"}]
    first, again = batch(rows), batch(rows)
    assert (again.status, again.rows, len(parrots)) == (1, first.rows, 1)


def test_a_chat_template_binds_only_chats(batch, parrots, monkeypatch):
    batch(ROWS[:1])
    monkeypatch.setenv("PARROT_TEMPLATE", "second")
    assert batch([*ROWS, CHAT]).status == 0
    monkeypatch.setenv("PARROT_TEMPLATE", "third")
    assert_refused(batch, None, [], "other chat template")


def test_an_image_file_that_has_changed_is_noticed(batch, parrots):
    Path("a.png").write_bytes(b"one")
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}]
    assert batch([{"messages": [{"role": "user", "content": parts}]}]).status == 0
    assert batch().status == 0
    Path("a.png").write_bytes(b"two")
    assert_refused(batch, None, [], "other content in image files")


def test_bits_that_were_asked_for_need_the_same_chip(batch, parrots, monkeypatch):
    batch(ROWS[:1], "--batch-invariant")
    monkeypatch.setattr(parrot.Parrot.platform, "description", "perch, threads: 8")
    assert batch(ROWS[:2], "--batch-invariant").status == 0
    monkeypatch.setattr(parrot.Parrot.platform, "description", "swing")
    assert_refused(batch, ROWS, ["--batch-invariant"], 'chip "perch", which is now "swing"')


def test_weights_that_are_replaced_while_the_model_loads_are_noticed(batch, parrots, monkeypatch):
    def load_engine(settings):
        return parrot.Parrot(settings.model_copy(update={"model": "newer"}))

    batch(ROWS[:2])
    monkeypatch.setattr(sys.modules[parrot.STARTUP], "load_engine", load_engine)
    assert_refused(batch, ROWS, [], "other weights")


def test_a_model_is_known_by_its_weights_and_not_by_its_folder(batch, tiny_llama):
    for folder in ("run1/final", "run2/final", "elsewhere"):
        shutil.copytree(tiny_llama, folder)
    weights = {k: v.clone() for k, v in load_file("run2/final/model.safetensors").items()}
    weights["model.norm.weight"][3] += 0.25
    save_file(weights, "run2/final/model.safetensors")
    flags = "--max-tokens=2", "--accelerator=cpu", "-m"
    assert batch(ROWS[:2], *flags, "run1/final").status == 0
    assert_refused(batch, None, [*flags, "run2/final"], "was answered with other weights")
    assert len(batch(ROWS, *flags, "elsewhere").bodies) == 4


def test_a_row_that_failed_for_a_passing_reason_is_tried_again(batch, parrots, monkeypatch):
    rows = [*ROWS, {"custom_id": "long", "prompt": "x" * 40}, {"custom_id": "slow", "prompt": "a"}]
    with monkeypatch.context() as patch:
        answer, late = parrot.result, Result(error="the grammar timed out")
        patch.setattr(parrot, "result", lambda it: late if len(it.prompt) == 1 else answer(it))
        first = batch(rows, "--kv-cache-tokens", 32)
    assert (first.status, len(first.bodies)) == (1, 4)
    OUT.rename("real.jsonl")
    OUT.symlink_to("real.jsonl")
    OUT.chmod(0o640)

    again = batch()
    assert (again.status, parrots[1].submitted, len(again.bodies)) == (0, 2, 6)
    assert all(again.rows[key] == first.rows[key] for key in first.bodies)
    assert OUT.is_symlink() and OUT.stat().st_mode & 0o777 == 0o640
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.jsonl", "real.jsonl"]


def test_a_failed_row_may_be_mended_or_taken_out(batch, parrots):
    assert batch([ROWS[0], {"custom_id": "r1", "promt": "typo"}, {"custom_id": "x"}]).status == 1
    done = batch(ROWS[:2])
    assert (done.status, list(done.rows)) == (0, ["r0", "r1"])


@pytest.mark.parametrize("limit", ["--kv-cache-tokens=11", "--max-model-len=12"])
def test_an_output_that_ran_out_of_room_is_made_again_with_more(batch, parrots, limit):
    rows = [ROWS[0], ROWS[1] | {"max_tokens": 2}]
    first = batch(rows, limit)
    assert texts(first) == {"r0": "prom", "r1": "pr"}
    assert "2 rows: 0 finished, 2 cut off at the length limit, 0 failed" in first.err
    assert batch(rows, limit).rows == first.rows
    assert texts(batch(rows)) == {"r0": "prompt 0", "r1": "pr"}
    assert parrots[-1].submitted == 1


def replace(path):
    shutil.copy(path, "copy")
    Path("copy").replace(path)


def overwrite(path):
    with path.open("r+b") as file:
        file.write(path.read_bytes().replace(b"prompt", b"PROMPT"))


def empty(path):
    path.write_bytes(b"")


@pytest.mark.parametrize("meddle", [replace, overwrite, empty, Path.unlink, Path.touch])
def test_an_output_that_is_changed_under_the_job_is_noticed(batch, parrots, monkeypatch, meddle):
    step, pending = parrot.Parrot.step, [meddle]

    def meddling(self):
        if pending and OUT.stat().st_size:
            pending.pop()(OUT)
        return step(self)

    monkeypatch.setattr(parrot.Parrot, "step", meddling)
    done = batch(ROWS, "--max-num-seqs", 1)
    assert not pending
    if meddle is not Path.touch:
        assert done.status == 2 and "out.jsonl was changed, replaced or removed" in done.err
        done = batch()
    assert (done.status, len(done.bodies)) == (0, 4)


def test_an_input_that_is_replaced_under_the_job_is_noticed(batch, parrots, monkeypatch):
    step = parrot.Parrot.step
    monkeypatch.setattr(parrot.Parrot, "step", lambda self: replace(IN) or step(self))
    done = batch(ROWS)
    assert done.status == 2 and "in.jsonl changed while the job ran" in done.err


def test_what_has_finished_is_written_when_the_engine_dies(batch, parrots, monkeypatch):
    step = parrot.Parrot.step

    def dying(self):
        return step(self) if len(self.open) == 5 else 1 / 0

    monkeypatch.setattr("deepinfer_batch.job.SLICE_SECONDS", -1)
    monkeypatch.setattr(parrot.Parrot, "step", dying)
    assert batch([*ROWS, {"prompt": "the longest of all"}], "--max-num-seqs", 5).status == 70
    assert OUT.read_text().count("\n") == 4


def test_an_output_of_the_first_release_resumes(batch, tiny_llama):
    shutil.copy(RELEASED / "in.jsonl", IN)
    shutil.copy(RELEASED / "out.jsonl", OUT)
    Path("tiny").symlink_to(tiny_llama)
    Path("other").symlink_to(tiny_llama)
    *whole, torn = OUT.read_text().splitlines(keepends=True)
    answered = [line for line in whole if json.loads(line)["response"]]
    assert len(answered) == len(whole) - 2 == 5 and not torn.endswith("\n")

    flags = "--max-tokens=4", "--accelerator=cpu", "-m"
    assert_refused(batch, None, [*flags, "other"], "was written by models/tiny, not other")
    done = batch(None, *flags, "tiny")
    assert OUT.read_text().startswith("".join(answered))
    assert (done.status, len(done.rows)) == (1, 9)
    assert done.rows.keys() - done.bodies.keys() == {"auto-7"}  # The long one has room now.
    assert batch(None, *flags, "other").rows == done.rows  # The new rows know the weights.
