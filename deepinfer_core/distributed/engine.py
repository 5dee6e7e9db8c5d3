"""An engine of several ranks, as rank 0 sees it: it routes requests, and calls every step."""

from __future__ import annotations

import itertools
import os
import secrets
import weakref
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from deepinfer_core.api import (
    EngineDeadError,
    Entries,
    Output,
    Prompt,
    RequestError,
    SamplingParams,
    Update,
)
from deepinfer_core.api.engine import NewWeights
from deepinfer_core.distributed import messages
from deepinfer_core.distributed.executor import Executor
from deepinfer_core.distributed.interrupts import interrupts_deferred
from deepinfer_core.distributed.worker import Worker
from deepinfer_core.distributed.world import group_size
from deepinfer_core.engine.request import SEED_BITS
from deepinfer_core.loader.given import named_tensors

# What an output counts as, in the choice of a rank, if it has no lower limit.
USUAL_OUTPUT_TOKENS = 1024


@dataclass
class _Assignment:
    rank: int
    load: int
    params: SamplingParams
    aborted: bool = False


class DistributedEngine:
    """Implements `api.Engine`."""

    def __init__(self, worker: Worker, rank_stats: list[dict[str, int]]) -> None:
        local = worker.engine
        self.settings, self.platform = local.settings, local.platform
        self.architecture, self.has_chat_format = local.architecture, local.has_chat_format
        self.prompt_encoder = local.prompt_encoder
        self.encode, self.encode_chat = local.encode, local.encode_chat
        self.token_bytes = local.token_bytes
        self._last_stats = rank_stats
        self._worker, self._executor = worker, Executor(worker)
        self._monitor = worker.parallel.monitor
        # Requests go to the first rank of a group, and to its peers if it is a tensor group.
        self._loads = dict.fromkeys(range(0, len(rank_stats), group_size(self.settings)), 0)
        self._num_peers = self.settings.tensor_parallel_size
        self._ids = itertools.count()
        self._open: dict[int, _Assignment] = {}
        self._unsent: defaultdict[int, list[Any]] = defaultdict(list)
        self._updates: list[Update] = []
        self._closed = False
        # Also when a program ends without `close`, which other ranks would take for a loss.
        self._end = weakref.finalize(self, self._executor.close)

    @property
    def busy(self) -> bool:
        return bool(self._open or self._updates)

    @property
    def is_sleeping(self) -> bool:
        return self._worker.engine.is_sleeping

    @property
    def model_identity(self) -> dict[str, str]:
        return self._worker.engine.model_identity

    @property
    def state_identity(self) -> str:
        return self._worker.engine.state_identity

    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        stream: bool = False,
        resume: Sequence[Output] = (),
        entries: Entries | None = None,
        owner: str | None = None,
    ) -> int:
        self.check_health()
        self.check_ready()
        request_id = next(self._ids)
        rank = min(self._loads, key=self._loads.__getitem__) if messages.can_travel(prompt) else 0
        if self._num_peers > 1 and not messages.can_travel(prompt):
            raise RequestError("with tensor_parallel_size, the data of media must be tensors")
        if self._num_peers > 1 and params.seed is None:
            params = params.model_copy(update={"seed": secrets.randbits(SEED_BITS)})
        output = min(params.max_tokens or USUAL_OUTPUT_TOKENS, USUAL_OUTPUT_TOKENS)
        request = _Assignment(rank, len(prompt.token_ids) + params.n * output, params)
        how: dict[str, Any] = {
            "stream": stream,
            "resume": resume,
            "entries": entries,
            "owner": owner,
        }
        with interrupts_deferred():
            if workers := self._workers_of(rank):
                self._worker.engine.input_processor.check(prompt, params, resume)
                message = messages.submit(request_id, prompt, params, **how)
            if rank == 0:
                self._worker.submit(request_id, prompt, params, **how)
            for worker in workers:
                self._unsent[worker].append(message)
            self._open[request_id] = request
            self._loads[rank] += request.load
        return request_id

    def abort(self, request_id: int) -> None:
        if request := self._open.get(request_id):
            with interrupts_deferred():
                request.aborted = True
                if request.rank == 0:
                    self._worker.abort(request_id)
                for worker in self._workers_of(request.rank):
                    self._unsent[worker].append({"abort": request_id})

    def export_state(self, prompt: Prompt, outputs: Sequence[Output] = ()) -> Callable[[], Entries]:
        """Any rank may hold some of it. Those that do are waited for here."""
        command = messages.export(prompt, outputs)
        export = partial(self._worker.engine.export_state, prompt, outputs)
        holders = [worker for rank in self._loads for worker in self._workers_of(rank)]
        with interrupts_deferred():
            commands = {rank: command | {"step": self._unsent.pop(rank, [])} for rank in holders}
            ours, answers = self._executor.call(commands, export)
        theirs = messages.read_entries(ChainMap(*answers))
        return lambda: {**ours(), **theirs}

    def export_media(self, prompt: Prompt) -> Callable[[], Entries]:
        """An encoder that is split cannot run on one rank, so its vectors are not handed over."""
        return dict if self._num_peers > 1 else self._worker.engine.export_media(prompt)

    def step(self) -> list[Update]:
        if self._monitor.failure or (self._open and not self._closed):
            if not all(request.aborted for request in self._open.values()):
                self.check_ready()
            with interrupts_deferred():
                self._step()
        updates, self._updates = self._updates, []
        return updates

    def reset_prefix_cache(self) -> None:
        with interrupts_deferred():
            self._worker.engine.reset_prefix_cache()
            for rank in self._executor.worker_ranks:
                self._unsent[rank].append({"reset_prefix_cache": True})

    def update_weights(self, source: NewWeights, *, final: bool = True) -> None:
        """Each rank reads a folder itself. Tensors go to all of them, by way of the host."""
        requests = (request.params for request in self._open.values() if not request.aborted)
        self._worker.engine.check_updatable(requests)
        try:
            if isinstance(source, str | os.PathLike):
                self._load(os.fspath(source))
                return
            write = partial(self._control, "write", version=secrets.token_hex())
            for bucket in messages.buckets(named_tensors(source)):
                write(bucket=bucket, final=False)
            if final:
                write(bucket=None, final=True)
        except BaseException:
            with suppress(EngineDeadError):
                self._control("abandon")
            raise

    def sleep(self, level: int = 1) -> None:
        self._worker.engine.check_can_sleep(level)
        self._control("sleep", level=level)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        if self._closed or not self.is_sleeping:
            self._worker.engine.wake_up(tags)
            return
        try:
            self._control("wake_up", tags=list(tags or ()))
        except Exception:
            with suppress(EngineDeadError):  # Ranks are all awake, or none is.
                self._control("sleep", level=1)
            raise

    def check_ready(self) -> None:
        self._worker.engine.check_ready()

    def check_health(self) -> None:
        self._monitor.check()

    def stats(self) -> dict[str, int]:
        """Sums over the ranks that take requests, except for the steps."""
        serving = self.rank_stats()[:: group_size(self.settings)]
        totals: Counter[str] = Counter()
        for stats in serving:
            totals.update(stats)
        return {**totals, "steps": max(stats["steps"] for stats in serving)}

    def rank_stats(self) -> list[dict[str, int]]:
        """Ask every rank now, since to count a long queue in each step would slow the steps.

        An engine that is closed or dead repeats the last answers.
        """
        if not self._closed:
            commands = {rank: {"stats": True, "step": []} for rank in self._executor.worker_ranks}
            with suppress(EngineDeadError), interrupts_deferred():
                ours, theirs = self._executor.call(commands, self._worker.stats)
                self._last_stats = [ours, *theirs]
        return self._last_stats

    def close(self) -> None:
        if self._closed:
            return
        with interrupts_deferred():
            for request_id in self._open:
                self.abort(request_id)
            if self._open:
                with suppress(EngineDeadError):
                    self._step()  # For what the aborted requests had produced.
            self._last_stats, self._closed = self.rank_stats(), True
            self._end()

    def _workers_of(self, rank: int) -> range:
        """Return the ranks that run the requests which are given to one, except rank 0."""
        return range(rank or 1, rank + self._num_peers)

    def _load(self, name: str) -> None:
        folder = Path(name).expanduser()
        self._control("load", folder=str(folder.absolute()) if folder.is_dir() else name)
        if not self._worker.parallel.world.on_one_machine:  # Each may have a copy of its own.
            commands = {r: {"identify": True, "step": []} for r in self._executor.worker_ranks}
            with interrupts_deferred():
                ours, theirs = self._executor.call(commands, lambda: self.model_identity)
            if any(identity != ours for identity in theirs):
                raise ValueError(f"{name} does not hold the same weights on every machine")

    def _control(self, action: str, **arguments: Any) -> None:
        """Have every rank act, after the submits and aborts that it has not yet been sent."""
        command, errors = {"control": action, **arguments}, []

        def ours() -> bool:
            try:
                return self._worker.control(command)
            except Exception as error:  # In the midst of a talk, it would end the engine.
                errors.append(error)
                return False

        commands = {r: command | {"step": self._unsent[r]} for r in self._executor.worker_ranks}
        with interrupts_deferred():
            dropped, answers = self._executor.call(commands, ours)
            self._unsent.clear()
        for rank, answer in zip(commands, answers, strict=True):
            if "error" in answer:
                errors.append(RuntimeError(f"rank {rank}: {answer['error']}"))
        if errors:
            raise errors[0]
        # A captured exchange must meet the same capture on every rank.
        if any(answer["dropped_graphs"] != dropped for answer in answers):
            self._control("drop_graphs")

    def _step(self) -> None:
        commands = {rank: {"step": self._unsent[rank]} for rank in self._executor.worker_ranks}
        updates, answers = self._executor.call(commands, self._worker.step)
        self._unsent.clear()
        sums = [self._worker.checksum, *(answer["checksum"] for answer in answers)]
        for rank, answer in zip(commands, answers, strict=True):
            if sums[rank] != sums[first := rank - rank % self._num_peers]:
                with self._monitor.guard():
                    raise EngineDeadError(f"ranks {first} and {rank} have drawn different tokens")
            updates += messages.read_updates(answer["updates"])
        for update in updates:
            self._take(update)

    def _take(self, update: Update) -> None:
        request = self._open[update.request_id]
        if update.result:
            del self._open[update.request_id]
            self._loads[request.rank] -= request.load
        self._updates.append(update)
