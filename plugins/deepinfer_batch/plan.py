"""What is left to do, worked out from both files before the model loads."""

from __future__ import annotations

import logging
import struct
from pathlib import PurePath

from deepinfer_batch.output import OutputFile
from deepinfer_batch.reader import InputFile
from deepinfer_batch.rows import CustomId, Label, RowParser, read_rows
from deepinfer_core.api import RequestError, StartupError

# A fingerprint and a line in one object, since the ids are all that grows with the input.
_ENTRY = struct.Struct("8sQ")

log = logging.getLogger("deepinfer")


class Plan:
    def __init__(self, source: InputFile, parser: RowParser, model: str) -> None:
        """Read the whole input. Refuse a repeated id, and warn of what else is amiss."""
        self._input = source.name
        self._model = model
        self._pending: dict[CustomId, bytes] = {}
        self.failed = 0
        """The failed rows that earlier runs left in the output."""
        malformed, first_fault, other_model = 0, "", None
        for row in read_rows(source):
            self._add(row.label)
            try:
                parser.parse(row)
            except RequestError as error:
                malformed += 1
                first_fault = first_fault or f"line {row.label.line}: {error}"
            else:
                if not other_model and row.model and not _same_model(str(row.model), model):
                    other_model = row.model
        self.total = len(self._pending)
        if malformed:
            log.warning("%d of %d rows are malformed; %s", malformed, self.total, first_fault)
        if other_model:
            log.warning("rows name the model %r, but %s answers them all", other_model, model)

    @property
    def left(self) -> int:
        return len(self._pending)

    def resume(self, output: OutputFile) -> None:
        """Strike off the rows that are answered, and refuse an output of some other job."""
        for answer in output.answers():
            entry = self._pending.pop(answer.custom_id, None)
            if entry is None:
                fault = f"repeats {answer.custom_id!r}, or {self._input} has no such row"
            elif not entry.startswith(answer.fingerprint):
                fault = f"answers another {answer.custom_id!r} than the one in {self._input}"
            elif answer.model is not None and not _same_model(answer.model, self._model):
                fault = f"was written by {answer.model}, not {self._model}"
            else:
                self.failed += answer.model is None
                continue
            raise StartupError(
                f"{output.name}, line {answer.line} {fault}; "
                "choose another output file, or delete the lines that are out of date"
            )

    def take(self, label: Label) -> bool:
        """Return whether a row is still to be run, and strike it off."""
        entry = self._pending.pop(label.custom_id, None)
        if entry is not None and not entry.startswith(label.fingerprint):
            raise StartupError(f"{self._input}, line {label.line} changed while the job ran")
        return entry is not None

    def _add(self, label: Label) -> None:
        if earlier := self._pending.get(label.custom_id):
            raise StartupError(
                f"{self._input}: the custom_id {label.custom_id!r} is on lines "
                f"{_ENTRY.unpack(earlier)[1]} and {label.line}; each row needs its own"
            )
        self._pending[label.custom_id] = _ENTRY.pack(label.fingerprint, label.line)


def _same_model(one: str, other: str) -> bool:
    """By the last part of the name, since a job may resume where the folder lies elsewhere."""
    return one == other or PurePath(one).name == PurePath(other).name
