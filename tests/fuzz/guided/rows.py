"""A template, a table's header and one row give a request or a clear error."""

import json
import logging
from contextlib import suppress
from string import Formatter

from deepinfer_batch.columns import FIELDS, Columns, cell_text, fold
from deepinfer_batch.inputs.shard import Record
from deepinfer_batch.rows import RowParser, read_rows
from deepinfer_core.api import RequestError, SamplingParams, SettingsError, StartupError
from deepinfer_core.api.openai import RequestParser
from tests.fuzz.guided import Target

BODIES = RequestParser(SamplingParams())
logging.getLogger("deepinfer").setLevel(logging.WARNING)


def cell(text):
    """One that begins with `=` has the type of its JSON, as in JSON rows and in Parquet."""
    with suppress(ValueError, RecursionError):
        return json.loads(text[1:]) if text.startswith("=") else text
    return text.encode(errors="surrogateescape")


def formatted(template, cells):
    """Return what `str.format` would, or None if it reads the template otherwise."""
    with suppress(ValueError, KeyError):
        parts = list(Formatter().parse(template))
        if not any(mark in template for mark in ":!["):
            return "".join(
                text + ("" if name is None else cell_text(cells[name])) for text, name, *_ in parts
            )
    return None


def check(data):
    """The input is the template, and then a line for each column: its name, a tab and its cell."""
    template, *lines = data.decode(errors="surrogateescape").split("\n")
    cells = {name: cell(text) for name, _, text in (line.partition("\t") for line in lines)}
    try:
        maker = Columns(template or None).bind("table", list(cells))
    except (SettingsError, StartupError):
        return
    value, problem = maker.request(cells)
    if template and not problem and len(set(map(fold, cells))) == len(cells):
        assert formatted(template, cells) in (None, value["prompt"])
    [row] = read_rows([("row", Record(1, value, problem))])
    for chat, system in (False, None), (True, "Be brief."):
        with suppress(RequestError):
            RowParser(BODIES, chat, system).parse(row)


SEEDS = [
    'Say {{{text}}} in { Language }\ntext\t{a}\nlanguage\t=["é", 1.5]\ncustom_id\t=48.0',
    '\nprompt\tHi\nmax_tokens\t7\nstop\t["a"]\nlogit_bias\t{"1": 2}\ntemperature\t=NaN\nn\t=2',
    '\nmessages\t[{"role": "user", "content": [{"type": "text", "text": "a"}]}]\n'
    'tools\t=[{"type": "function", "function": {"name": "f", "parameters": {}}}]\n'
    'response_format\t{"type": "json_schema", "json_schema": {"schema": {}}}',
    '\nprompt\t=[1, 2]\nchoice\t=["a"]\nseed\t1e3\nlogprobs\t=true\nchat_template_kwargs\t{}',
]
WORDS = [*(f"\n{name}\t" for name in FIELDS), "{{", "}}", "{}", "=null", "[]", "1e999", "\\ud800"]
ROWS = Target(check, [seed.encode() for seed in SEEDS], WORDS)
