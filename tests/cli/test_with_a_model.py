"""The commands on the real engine."""

import io
import json
import sys
from pathlib import Path

import pytest

from deepinfer_core import LLM, SamplingParams

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_batch_gives_the_librarys_answers(batch, tiny_llama):
    prompts = [f"prompt {i} " * (1 + i % 4) for i in range(12)]
    fields = [{"seed": i, "max_tokens": 2 + i % 5, "n": 1 + i % 2} for i in range(12)]
    rows = [{"custom_id": i, "prompt": prompts[i], **fields[i]} for i in range(12)]
    rows.append({"custom_id": "long", "prompt": "x" * 2000})
    flags = "--batch-invariant --max-num-seqs 3 --logprobs 1 --return-token-ids"
    done = batch(rows, "--model", tiny_llama, *flags.split())
    assert done.status == 1
    assert done.rows["long"]["error"]["message"].startswith("line 13: the prompt is too long")

    with LLM(str(tiny_llama), batch_invariant=True) as llm:
        results = llm.generate(prompts, [SamplingParams(**each) for each in fields])
    for index, result in enumerate(results):
        choices = done.bodies[index]["choices"]
        assert [(c["text"], c["token_ids"], c["logprobs"]["token_logprobs"]) for c in choices] == [
            (output.text, output.token_ids, output.token_logprobs) for output in result.outputs
        ]


def test_a_row_that_would_exhaust_the_memory_fails_alone_and_early(batch, tiny_llama):
    def chat(text):
        return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}

    every_logprob = {"prompt": "a", "logprobs": -1, "max_tokens": 200, "n": 100}
    rows = [chat("Hi"), chat("word " * 6_000_000), every_logprob, chat("Bye")]
    done = batch(rows, "--model", tiny_llama, "--accelerator", "cpu")
    assert (done.status, sorted(done.bodies)) == (1, ["auto-1", "auto-4"])
    assert "characters" in done.rows["auto-2"]["error"]["message"]  # It was never in tokens.
    assert "5,000,000" in done.rows["auto-3"]["error"]["message"]


def test_the_returned_seed_replays_a_row(batch, tiny_llama):
    row = {"prompt": [1, 2, 3], "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    flags = "--model", tiny_llama, "--batch-invariant"
    first = batch([row], *flags).bodies["auto-1"]
    again = batch([row, row | {"seed": first["seed"]}], *flags).bodies["auto-2"]
    assert again["choices"] == first["choices"]


def test_impossible_tokens_are_strict_json(batch, scripted):
    model = scripted(logits={ord("a"): 0, ord("b"): -1e30})
    body = {"prompt": "abb", "max_tokens": 2, "top_k": 2, "logprobs": 5, "echo": True}
    [choice] = batch([{"body": body}], "--model", model).bodies["auto-1"]["choices"]
    assert choice["text"] == "abbaa"
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([None, -9999, -9999, 0, 0])
    # They are the model's own: top_k leaves more than two.
    assert sorted(choice["logprobs"]["top_logprobs"][-1].values()) == pytest.approx([-50] * 4 + [0])


def test_the_example_prompts_run(cli, tiny_llama):
    done = cli(
        "batch", "-m", tiny_llama, "-i", EXAMPLES / "prompts.jsonl", "-o", "-", "--max-tokens", 2
    )
    assert (done.status, len(done.out.splitlines())) == (0, 4)


def test_generate_streams_the_text_alone_to_stdout(cli, scripted):
    model = scripted(["go", " on", "!"])
    done = cli("generate", "--model", model, "--raw", "x", "--seed", 5)
    assert (done.status, done.out) == (0, "go on!\n")
    assert "4 tokens" in done.err and "seed 5" in done.err
    done = cli("generate", "--model", model, "--raw", "x", "-n", 2, "--stop", "!")
    assert done.out == "go on\n--- output 2 of 2\ngo on\n"


def test_generate_uses_the_chat_format_unless_raw(cli, tiny_llama, monkeypatch):
    flags = "--model", tiny_llama, "--max-tokens", 1
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"hi")))
    chat = json.loads(cli("generate", "-", "--json", *flags).out)
    assert (
        bytes(token for token in chat["prompt_token_ids"] if token < 256) == b"user\nhiassistant\n"
    )
    [raw] = json.loads(cli("generate", "hi", "--raw", "--logprobs", 0, *flags).out)["choices"]
    assert raw["prompt_token_ids"] == list(b"hi")
    assert [list(top) for top in raw["logprobs"]["top_logprobs"]] == [raw["logprobs"]["tokens"]]


def test_a_broken_plugin_that_nobody_named_does_not_stop_generation(cli, scripted, install_plugin):
    install_plugin("broken", "cli_broken", "raise OSError('no driver')")
    done = cli("generate", "--model", scripted(["ok"]), "--raw", "x")
    assert (done.status, done.out) == (0, "ok\n")
    assert "no driver" in done.err
