import re
from dataclasses import fields
from pathlib import Path

from deepinfer_core import SamplingParams
from deepinfer_core.api import Output, Result

DOC = (Path(__file__).parents[2] / "docs" / "usage.md").read_text()


def table(heading):
    """Return the second cell of each row, by the names in its first."""
    lines = DOC[DOC.index(f"| {heading} |") :].split("\n\n")[0].splitlines()[2:]
    rows = [line.split("|")[1:3] for line in lines]
    return {name: cell.strip(" `") for names, cell in rows for name in re.findall(r"\w+", names)}


def test_the_tables_are_complete(tiny_llama, start):
    assert table("Parameter") == {name: repr(value) for name, value in SamplingParams()}
    assert set(table("Field of a result")) == {field.name for field in fields(Result)}
    assert set(table("Field of an output")) == {field.name for field in fields(Output)}
    assert set(table("Key of `stats()`")) == set(start(tiny_llama).stats())
