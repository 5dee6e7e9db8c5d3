"""An engine of several ranks, as rank 0 sees it: it deals out requests, and calls every step."""

from __future__ import annotations

import itertools
import os
import signal
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from deepinfer_core.api import (
    EngineDeadError,
    Entries,
    Output,
    Prompt,
    ReplyParser,
    SamplingParams,
    Update,
)
from deepinfer_core.distributed import orders
from deepinfer_core.distributed.member import Member
from deepinfer_core.engine.engine import LocalEngine
from deepinfer_core.text import TextStream

# What an output counts as, in the choice of a rank, if it has no lower limit.
USUAL_OUTPUT_TOKENS = 1024


@dataclass
class _Reader:
    """Parses one output. A parser cannot travel, so other ranks send plain text."""

    parser: ReplyParser
    called: bool = False

    def read(self, output: Output) -> None:
        reply = self.parser.feed(output.text, last=output.finish_reason is not None)
        output.text, output.reasoning = reply.text, reply.reasoning or None
        output.tool_calls = reply.tool_calls
        self.called |= bool(reply.tool_calls)
        if self.called and output.finish_reason == "stop":
            output.finish_reason = "tool_calls"


@dataclass
class _Open:
    rank: int
    load: int
    parser: Callable[[], ReplyParser] | None = None
    streams: dict[int, _Reader] = field(default_factory=dict)


class RankedEngine:
    """Implements `api.Engine`."""

    def __init__(
        self, local: LocalEngine, member: Member, rank_stats: list[dict[str, int]]
    ) -> None:
        self.settings, self.platform = local.settings, local.platform
        self.architecture, self.has_chat_format = local.architecture, local.has_chat_format
        self.encode, self.encode_chat = local.encode, local.encode_chat
        self.token_bytes, self.export_media = local.token_bytes, local.export_media
        self._last_stats = rank_stats
        self._desk, self._member, self._team = orders.Desk(local), member, member.team
        self._others = range(1, member.team.place.size)
        # Of a context group, only the first rank takes requests.
        self._loads = dict.fromkeys(
            range(0, len(rank_stats), self.settings.context_parallel_size), 0
        )
        self._ids = itertools.count()
        self._open: dict[int, _Open] = {}
        self._orders: defaultdict[int, list[Any]] = defaultdict(list)
        self._updates: list[Update] = []
        self._closed = False
        # Also when a program ends without `close`, which other ranks would take for a loss.
        self._end = weakref.finalize(self, _end, local, member, os.getpid())

    @property
    def busy(self) -> bool:
        return bool(self._open or self._updates)

    @property
    def state_identity(self) -> str:
        return self._desk.engine.state_identity

    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        stream: bool = False,
        resume: Sequence[Output] = (),
        entries: Entries | None = None,
    ) -> int:
        self.check_health()
        if self._closed:
            raise RuntimeError("the engine is closed")
        request_id, intake = next(self._ids), self._desk.engine.intake
        rank = min(self._loads, key=self._loads.__getitem__) if orders.can_travel(prompt) else 0
        output = min(params.max_tokens or USUAL_OUTPUT_TOKENS, USUAL_OUTPUT_TOKENS)
        request = _Open(rank, len(prompt.token_ids) + params.n * output)
        how: dict[str, Any] = {"stream": stream, "resume": resume, "entries": entries}
        with _interrupts_deferred():
            if rank == 0:
                self._desk.submit(request_id, prompt, params, **how)
            else:
                intake.check(prompt, params, resume)
                self._orders[rank].append(orders.submit_order(request_id, prompt, params, **how))
                if prompt.reply_parser and intake.tokenizer and not params.constrained:
                    request.parser = prompt.reply_parser
                    for earlier in resume if stream else ():
                        text = TextStream(intake.tokenizer, params.stop, prompt.token_ids)
                        for token_id in earlier.token_ids:
                            text.push(token_id, may_stop=False)
                        reader = request.streams[earlier.index] = _Reader(request.parser())
                        reader.read(Output(text=text.take(last=False)))
            self._open[request_id] = request
            self._loads[rank] += request.load
        return request_id

    def abort(self, request_id: int) -> None:
        if request := self._open.get(request_id):
            if request.rank == 0:
                self._desk.abort(request_id)
            else:
                self._orders[request.rank].append({"abort": request_id})

    def export_state(self, prompt: Prompt, outputs: Sequence[Output] = ()) -> Callable[[], Entries]:
        """Any rank may hold some of it. Those that do are waited for here."""
        others = [rank for rank in self._loads if rank]
        with _interrupts_deferred(), self._team.together():
            self._team.host.send(dict.fromkeys(others, orders.export_order(prompt, outputs)))
            answers = self._team.host.receive(others)
        theirs = {name: bytes(entry) for answer in answers for name, entry in answer.items()}
        ours = self._desk.engine.export_state(prompt, outputs)
        return lambda: {**ours(), **theirs}

    def step(self) -> list[Update]:
        if self._team.failure or (self._open and not self._closed):
            with _interrupts_deferred():
                self._step()
        updates, self._updates = self._updates, []
        return updates

    def check_health(self) -> None:
        if self._team.failure:
            raise EngineDeadError(self._team.failure)

    def stats(self) -> dict[str, int]:
        """Sums over the ranks that take requests, except for the steps."""
        serving = self.rank_stats()[:: self.settings.context_parallel_size]
        totals: Counter[str] = Counter()
        for stats in serving:
            totals.update(stats)
        return {**totals, "steps": max(stats["steps"] for stats in serving)}

    def rank_stats(self) -> list[dict[str, int]]:
        ours = self._last_stats[0] if self._closed else self._desk.engine.stats()
        return [ours | self._member.stats(), *self._last_stats[1:]]

    def close(self) -> None:
        if self._closed:
            return
        with _interrupts_deferred():
            for request_id in self._open:
                self.abort(request_id)
            with suppress(EngineDeadError):
                self._step()  # For what the aborted requests had produced.
            self._last_stats, self._closed = self.rank_stats(), True
            self._end()

    def _step(self) -> None:
        host = self._team.host
        with self._team.together():
            host.send({rank: {"step": self._orders.pop(rank, [])} for rank in self._others})
            updates = self._desk.step()
            answers = host.receive(self._others)
        for rank, answer in zip(self._others, answers, strict=True):
            self._last_stats[rank] = answer["stats"]
            updates += orders.read_updates(answer["updates"])
        for update in updates:
            self._take(update)

    def _take(self, update: Update) -> None:
        request = self._open[update.request_id]
        if request.parser and (delta := update.delta):
            if delta.index not in request.streams:
                request.streams[delta.index] = _Reader(request.parser())
            request.streams[delta.index].read(delta)
        if update.result:
            if request.parser:
                for output in update.result.outputs:
                    _Reader(request.parser()).read(output)
            del self._open[update.request_id]
            self._loads[request.rank] -= request.load
        self._updates.append(update)


def _end(local: LocalEngine, member: Member, owner: int) -> None:
    if os.getpid() != owner:  # A fork of rank 0 is ending.
        return
    team = member.team
    try:
        with suppress(EngineDeadError), team.together():
            team.expect_exits()
            team.host.send(dict.fromkeys(range(1, team.place.size)))
        local.close()
    finally:
        member.close()


def serve(local: LocalEngine, member: Member) -> None:
    """Be any rank but the first, until that one closes the engine."""
    team, desk = member.team, orders.Desk(local)
    while True:
        with team.together(timed=False):
            message: Mapping[str, Any] | None = team.host.receive([0], patient=True)[0]
        if message is None:
            break
        with team.together():
            if "export" in message:
                team.host.send({0: desk.export(message)})
                continue
            for order in message["step"]:
                desk.follow(order)
            team.host.send({0: {"updates": desk.step(), "stats": local.stats() | member.stats()}})
    local.close()
    member.close()


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Ctrl-C in the midst of an exchange would leave the ranks out of step for good."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    frames: list[Any] = []

    def defer(number: int, frame: Any) -> None:
        if frames:  # The user insists.
            handler(number, frames.pop())
        frames.append(frame)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if frames:
        handler(signal.SIGINT, frames[0])
