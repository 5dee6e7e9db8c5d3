"""What is left to do, worked out from both files before the model loads."""

from __future__ import annotations

import json
import logging
import re
import sqlite3
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from deepinfer_batch.inputs.source import Source, changed
from deepinfer_batch.outputs.results import Outcome, Results
from deepinfer_batch.provenance import Facts, Provenance, compare, room
from deepinfer_batch.rows import Label, Row, RowParser, read_rows
from deepinfer_core.api import Engine, RequestError, StartupError
from deepinfer_core.api.openai import Request

# An id is kept as its `ascii`, which tells 7 from "7".
TABLES = (
    "rows (id PRIMARY KEY, fingerprint, place, answered)",
    "answers (id PRIMARY KEY, fingerprint, line, request, outcome, cut_at)",
    "outdated (line PRIMARY KEY)",
)
_OUTDATED = "SELECT line FROM outdated ORDER BY line"

log = logging.getLogger("deepinfer")


class Worklist:
    """Refuses an output that holds another kind of answer than this run would add.

    A failed row binds nothing: it is dropped and runs again, since its cause may have passed.
    """

    def __init__(
        self,
        ledger: sqlite3.Connection,
        source: Source,
        parser: RowParser,
        results: Results,
        provenance: Provenance,
    ) -> None:
        self._ledger, self._source, self._parser = ledger, source, parser
        self._results, self._provenance = results, provenance
        self._engines: dict[str, tuple[int, Facts]] = {}
        """Each kind of engine that has answered, after the first line that it wrote."""
        self.total = self.left = self._malformed = 0
        self._read_answers()
        self._read_rows()
        self._check_engines()

    @property
    def needs_engine(self) -> bool:
        limit = self._provenance.settings.max_model_len or float("inf")
        return (
            self.left > self._malformed
            or any(self._provenance.leaves_open(facts) for _, facts in self._engines.values())
            or bool(self._ask("SELECT 1 FROM answers WHERE cut_at < ?", limit))
        )

    def settle(self, engine: Engine | None) -> Counter[Outcome]:
        """Check what only the engine could tell, and drop the results that are to be made again.

        This is the first change to the output. Return the outcomes of the rows that stay.
        """
        if engine:
            self._provenance.started(engine)
            self._check_engines()
            self._reopen_cut_rows(room(engine))
        self._source.check_unchanged()
        self._results.begin(line for [line] in self._ledger.execute(_OUTDATED))
        counts = self._ledger.execute("SELECT outcome, count(*) FROM answers GROUP BY outcome")
        return Counter({Outcome(outcome): count for outcome, count in counts})

    def pending(self) -> Iterator[Row]:
        """Read the input again, and yield the rows that are still to be run."""
        take = "DELETE FROM rows WHERE id = ? AND fingerprint = ? AND NOT answered"
        for row in read_rows(self._source.requests()) if self.left else ():
            key = ascii(row.label.custom_id), row.label.fingerprint
            if self._ledger.execute(take, key).rowcount:
                self.left -= 1
                yield row
        if self.left:
            raise changed(self._source.name)

    def _read_answers(self) -> None:
        settings = self._provenance.settings
        names = {settings.model}
        older: dict[str, int] = {}
        for answer in self._results.answers():
            if answer.body is None:
                self._ledger.execute("INSERT INTO outdated VALUES (?)", [answer.line])
                continue
            facts = dict(answer.provenance or {})
            request, length = facts.pop("request", None), facts.pop("length", 0)
            cut_at = length if facts.pop("out_of_room", False) else None
            if answer.provenance is None:
                older.setdefault(answer.body["model"], answer.line)
            else:
                names.add(answer.body["model"])
                self._engines.setdefault(repr(facts), (answer.line, facts))
            if length > (settings.max_model_len or length):
                limit = f"max_model_len (--max-model-len) is now {settings.max_model_len}"
                raise self._refusal(answer.line, f"has {length} tokens, and {limit}")
            key, request = ascii(answer.custom_id), json.dumps(request)
            outcome = Outcome.of(answer.body).value
            entry = key, answer.fingerprint, answer.line, request, outcome, cut_at
            try:
                self._ledger.execute("INSERT INTO answers VALUES (?, ?, ?, ?, ?, ?)", entry)
            except sqlite3.IntegrityError:
                raise self._refusal(answer.line, f"repeats {answer.custom_id!r}") from None
        # Release 0.1 recorded only the model's name, of which the folders above may change.
        for name, line in older.items():
            if PurePath(name).name not in {PurePath(known).name for known in names}:
                raise self._refusal(line, f"was written by {name}, not {settings.model}")
            log.warning("release 0.1 wrote some results, without their weights or parameters")

    def _read_rows(self) -> None:
        """Refuse a repeated id, and warn of what else is amiss."""
        model, first_fault, other_model = self._provenance.settings.model, "", None
        for row in read_rows(self._source.requests()):
            try:
                request = self._parser.parse(row)
            except RequestError as error:
                request, first_fault = None, first_fault or f"{row.label.place}: {error}"
            else:
                if row.model and PurePath(str(row.model)).name != PurePath(model).name:
                    other_model = other_model or row.model
            answered = self._is_answered(row.label, request)
            self._add(row.label, answered)
            self.total += 1
            self.left += not answered
            self._malformed += not (answered or request)
        strays = "SELECT line, id FROM answers WHERE id NOT IN (SELECT id FROM rows)"
        if stray := self._ask(strays):
            fault = f"answers {stray[1]}, and {self._source.name} has no such row"
            raise self._refusal(stray[0], fault)
        if self._malformed:
            log.warning("%d of %d rows are malformed; %s", self._malformed, self.total, first_fault)
        if other_model:
            log.warning("rows name the model %r, but %s answers them all", other_model, model)

    def _add(self, label: Label, answered: bool) -> None:
        key = ascii(label.custom_id)
        entry = key, label.fingerprint, label.place.encode(errors="replace"), answered
        try:
            self._ledger.execute("INSERT INTO rows VALUES (?, ?, ?, ?)", entry)
        except sqlite3.IntegrityError:
            earlier = self._ask("SELECT place FROM rows WHERE id = ?", key)[0].decode()
            places = f"{earlier} and {label.place}"
            if one_file := re.fullmatch(r"(\w+) (\d+) and \1 (\d+)", places):
                places = one_file.expand(r"\1s \2 and \3")
            raise StartupError(
                f"{self._source.name}: the custom_id {label.custom_id!r} is on {places}; "
                "each row needs its own"
            ) from None

    def _is_answered(self, label: Label, request: Request | None) -> bool:
        query = "SELECT fingerprint, line, request FROM answers WHERE id = ?"
        if not (answer := self._ask(query, ascii(label.custom_id))):
            return False
        fingerprint, line, earlier = answer[0], answer[1], json.loads(answer[2])
        if request and earlier is not None:
            self._refuse_any(line, compare(earlier, self._provenance.of_request(request)))
        if fingerprint != label.fingerprint:
            fault = f"answers another {label.custom_id!r} than the one in {self._source.name}"
            raise self._refusal(line, fault)
        if not request and earlier is not None:
            raise self._refusal(line, "answers a row that is malformed with these flags")
        return True

    def _check_engines(self) -> None:
        for line, facts in self._engines.values():
            self._refuse_any(line, self._provenance.differences(facts))

    def _reopen_cut_rows(self, limit: int) -> None:
        cut, execute = "FROM answers WHERE cut_at < ?", self._ledger.execute
        execute(f"UPDATE rows SET answered = 0 WHERE id IN (SELECT id {cut})", [limit])
        execute(f"INSERT INTO outdated SELECT line {cut}", [limit])
        if count := execute(f"DELETE {cut}", [limit]).rowcount:
            log.info("%d rows ran out of room before, and run again with more", count)
            self.left += count

    def _ask(self, query: str, *values: object) -> Any:
        return self._ledger.execute(query, values).fetchone()

    def _refuse_any(self, line: int, differences: list[str]) -> None:
        if differences:
            raise self._refusal(line, f"was answered with {', and with '.join(differences)}")

    def _refusal(self, line: int, fault: str) -> StartupError:
        return StartupError(
            f"{self._results.name}, line {line} {fault}; "
            "choose another output file, or delete the lines that are out of date"
        )
