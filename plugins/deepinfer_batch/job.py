"""The loop: keep the engine fed from the input, and write each result as it finishes."""

from __future__ import annotations

from collections.abc import Iterator

from deepinfer_batch.output import OutputFile, request_name
from deepinfer_batch.progress import Progress
from deepinfer_batch.rows import Label, Row, RowParser
from deepinfer_core.api import Engine, Prompt, RequestError, Result
from deepinfer_core.api.openai import Request, Responder

# One full batch runs while another waits, so the engine has work even if all finish together.
OPEN_BATCHES = 2


class Job:
    def __init__(
        self, engine: Engine, parser: RowParser, output: OutputFile, progress: Progress
    ) -> None:
        settings = engine.settings
        assert settings.max_num_seqs and settings.max_num_batched_tokens
        self._engine = engine
        self._parser = parser
        self._output = output
        self._progress = progress
        self._responder = Responder(engine.settings.model, engine.token_bytes)
        self._open: dict[int, tuple[Label, Request]] = {}
        self._free_sequences = OPEN_BATCHES * settings.max_num_seqs * settings.data_parallel_size
        self._step_tokens = settings.max_num_batched_tokens * settings.data_parallel_size

    def run(self, rows: Iterator[Row]) -> None:
        more = True
        while more or self._open:
            more = more and self._feed(rows)
            finished = False
            for update in self._engine.step() if self._open else ():
                if update.result is not None:
                    self._finish(update.request_id, update.result)
                    finished = True
            if finished:
                self._output.flush()
            self._progress.tick()

    def _feed(self, rows: Iterator[Row]) -> bool:
        """Submit rows while there is room, and return whether any may be left.

        It stops at a step's worth of new tokens, so that tokenizing overlaps the device's work.
        """
        tokens = self._step_tokens
        while self._free_sequences > 0 and tokens > 0:
            if (row := next(rows, None)) is None:
                return False
            try:
                request = self._parser.parse(row)
                prompt = self._encode(request)
                request_id = self._engine.submit(prompt, request.params)
            except RequestError as error:
                self._fail(row.label, str(error))
                self._output.flush()
                tokens -= 1
            else:
                self._open[request_id] = row.label, request
                self._free_sequences -= request.params.n
                tokens -= len(prompt.token_ids)
        return True

    def _encode(self, request: Request) -> Prompt:
        try:
            return request.encode(self._engine)
        except RequestError:
            raise
        except Exception as error:
            # Encoding changes no state. If it stopped the job, every rerun would stop here too.
            raise RequestError(f"the prompt cannot be encoded: {error!r}") from error

    def _finish(self, request_id: int, result: Result) -> None:
        label, request = self._open.pop(request_id)
        self._free_sequences += request.params.n
        if result.error is not None:
            self._fail(label, result.error)
            return
        name = request_name(label)
        self._output.add_response(label, name, self._responder.body(request, result, name))
        self._progress.done += 1

    def _fail(self, label: Label, message: str) -> None:
        self._output.add_error(label, message)
        self._progress.done += 1
        self._progress.failed += 1
