"""The input's rows, in their order, each beside the cells that its result adds."""

from __future__ import annotations

import itertools
import json
import logging
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from deepinfer_batch.inputs.source import Source, changed
from deepinfer_batch.ledger import scratch_database
from deepinfer_batch.outputs.results import Answer, Results
from deepinfer_batch.rows import read_rows

Cells = dict[str, Any]

ALWAYS = ("generated_text", "generated_reasoning", "finish_reason", "error")
TOKEN_IDS = "generated_token_ids"

log = logging.getLogger("deepinfer")


class Table:
    def __init__(self, source: Source, results: Results, index: sqlite3.Connection) -> None:
        self.source, self._results, self._index = source, results, index
        added = dict.fromkeys(ALWAYS)
        for answer in results.answers():
            entry = ascii(answer.custom_id), answer.offset, answer.size
            index.execute("INSERT INTO places VALUES (?, ?, ?)", entry)
            added |= dict.fromkeys(name for cells in _generated(answer) for name in cells)
        self.columns = source.columns
        ending = _free_ending(list(added), self.columns)
        self.added = {name: name + ending for name in added}
        """The name in the output of each generated column."""
        if ending:
            log.info("the input has such columns too, so the added ones end with %s", ending)

    @property
    def header(self) -> list[str]:
        return [*self.columns, *self.added.values()]

    def cells(self) -> Iterator[list[Any]]:
        """Yield the input's rows. One that could not be parsed has only gaps."""
        for shard, spelling in zip(self.source.shards, self.source.spellings, strict=True):
            names = [spelling.get(name) for name in self.columns]
            for record in shard.records():
                cells = record.value if isinstance(record.value, dict) else {}
                yield [cells.get(name) for name in names]

    def generated(self) -> Iterator[list[list[Any]]]:
        """For each row of the input, yield the added cells of each of its outputs."""
        query = "SELECT offset, size FROM places WHERE id = ?"
        for row in read_rows(self.source.requests()):
            if not (place := self._index.execute(query, [ascii(row.label.custom_id)]).fetchone()):
                raise changed(self.source.name)
            outputs = _generated(self._results.at(*place))
            yield [[cells.get(name) for name in self.added] for cells in outputs]

    def rows(self) -> Iterator[tuple[list[Any], list[Any]]]:
        for cells, outputs in zip(self.cells(), self.generated(), strict=True):
            yield from ((cells, added) for added in outputs)


@contextmanager
def open_table(source: Source, results: Results) -> Iterator[Table]:
    with scratch_database("places (id PRIMARY KEY, offset, size)") as index:
        yield Table(source, results, index)
    source.check_unchanged()


def _generated(answer: Answer) -> Iterator[Cells]:
    if answer.body is None:
        yield {"error": answer.error}
        return
    for choice in answer.body["choices"]:
        message = choice.get("message", {})
        cells = {
            "generated_text": choice.get("text") or message.get("content") or "",
            "generated_reasoning": message.get("reasoning"),
            "finish_reason": choice.get("finish_reason"),
        }
        if "token_ids" in choice:
            cells[TOKEN_IDS] = choice["token_ids"]
        nested = {
            "generated_tool_calls": message.get("tool_calls"),
            "generated_logprobs": choice.get("logprobs"),
            "prompt_logprobs": choice.get("prompt_logprobs") or answer.body.get("prompt_logprobs"),
        }
        yield cells | {name: json.dumps(value) for name, value in nested.items() if value}


def _free_ending(added: list[str], columns: list[str]) -> str:
    """One job's output may be the next one's input, and no column is ever overwritten."""
    taken = {name.casefold() for name in columns}
    endings = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    return next(end for end in endings if taken.isdisjoint(name + end for name in added))
