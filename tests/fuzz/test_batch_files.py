"""Whatever a row holds, it is answered or it fails alone, through a real engine."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepinfer_core.cli import main
from tests.support import bodies
from tests.support.fuzzing import damaged_bytes, damaged_data, fuzzed

ENVELOPE = {"custom_id": "a", "method": "POST", "url": "/v1/completions"}
ROWS = bodies.COMPLETION, bodies.CHAT, ENVELOPE | {"body": bodies.ECHO}
GOOD = json.dumps({"custom_id": "good", "prompt": "Hi", "max_tokens": 1}).encode() + b"\n"
INPUT, OUTPUT = Path("in.jsonl"), Path("out.jsonl")


@pytest.fixture
def batch(tiny_llama, capfd):
    def run(rows, earlier=b""):
        INPUT.write_bytes(rows)
        OUTPUT.write_bytes(earlier)
        small = ["--accelerator=cpu", "--max-model-len=64", "--set=plugins.enabled=[]"]
        status = main(["batch", f"-m{tiny_llama}", f"-i{INPUT}", f"-o{OUTPUT}", *small])
        errors = capfd.readouterr().err
        assert status in (0, 1, 2), errors
        return status, errors

    return run


def results():
    rows = [
        json.loads(line, parse_constant=pytest.fail)
        for line in OUTPUT.read_bytes().split(b"\n")[:-1]
    ]
    for row in rows:
        assert not row["error"] or "cannot be encoded" not in row["error"]["message"], row
    return rows


@fuzzed(15)
@given(st.lists(damaged_data(*ROWS), min_size=8, max_size=8))
def test_rows(batch, rows):
    rows = [row | {"custom_id": n} if isinstance(row, dict) else row for n, row in enumerate(rows)]
    status, errors = batch(b"".join(json.dumps(row).encode() + b"\n" for row in rows) + GOOD)
    if status == 2:  # A first row that begins an array.
        assert isinstance(rows[0], list), errors
    else:
        by_id = {row["custom_id"]: row for row in results()}
        assert len(by_id) == len(rows) + 1 and by_id["good"]["response"]


LAYOUTS = [
    "\n".join(map(json.dumps, ROWS)).encode(),
    json.dumps(ROWS, indent=1).encode(),
    "\n".join(json.dumps(row, indent=1) for row in ROWS).encode("utf-16"),
]


@fuzzed(15)
@given(st.one_of(*map(damaged_bytes, LAYOUTS)))
def test_the_bytes_of_an_input(batch, data):
    status, errors = batch(data)
    if status == 2:
        assert errors.startswith(f"error: {INPUT}")
    else:
        assert any(row["error"] for row in results()) == status


@fuzzed(15)
@given(st.data())
def test_an_output_to_resume(batch, data):
    batch(GOOD)
    [row], written = results(), OUTPUT.read_bytes()
    earlier = data.draw(
        damaged_bytes(written) | damaged_data(row).map(lambda row: json.dumps(row).encode())
    )
    status, errors = batch(GOOD, earlier)
    if status == 2:
        assert str(OUTPUT) in errors and OUTPUT.read_bytes() == earlier
    else:
        assert OUTPUT.read_bytes().count(b'"good"') >= 1
