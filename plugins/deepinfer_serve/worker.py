"""The engine's own process. One thread reads orders, one steps, one writes, and one watches."""

from __future__ import annotations

import logging
import os
import pickle
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue

import msgspec

from deepinfer_core import LLM
from deepinfer_core.api import (
    Engine,
    EngineDeadError,
    Entries,
    Prompt,
    SamplingParams,
    StartupError,
    Update,
)
from deepinfer_serve import wire
from deepinfer_serve.child import connect_to_parent, read_frames
from deepinfer_serve.prepare import Prepared, prepare
from deepinfer_serve.trainer_orders import TrainerOrders
from deepinfer_serve.watchdog import Watchdog

logger = logging.getLogger("deepinfer")

PREFILL_ONLY = SamplingParams(max_tokens=1, temperature=0)
IDLE_SECONDS = 0.1
# While requests pour in, those that run still get a step this often.
ORDERS_SECONDS = 0.05
COUNTING_SHARE = 0.05


@dataclass
class _Running:
    number: int
    prompt: Prompt
    prefills: bool
    allows_updates: bool
    cancelled: bool = False


class Worker:
    def __init__(self, engine: Engine, channel: socket.socket, hang_seconds: float) -> None:
        self._engine, self._channel = engine, channel
        self._watchdog = Watchdog(threading.get_ident(), wire.PULSES_IN_LIMIT)
        self._pulse_seconds = hang_seconds / wire.PULSES_IN_LIMIT
        self._stopped = threading.Event()
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._writer, self._exporter = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._news: wire.News = []
        self._running: dict[int, _Running] = {}
        self._request_ids: dict[int, int] = {}
        self._trainer = TrainerOrders(engine)
        self._held: dict[int, tuple[wire.Job, Prepared, Entries]] = {}
        """The jobs that have come while a trainer had the engine."""
        self._counting: list[int] = []
        self._next_count = 0.0
        self._profile: tuple[float, Callable[[], None]] | None = None

    def serve(self, frames: Iterator[bytes]) -> None:
        """Return once the server has closed the channel, or the engine has died."""
        threading.Thread(target=self._read, args=(frames,), daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            while not self._stopped.is_set():
                self._watchdog.rounds += 1
                self._follow_orders()
                self._follow_trainer()
                self._answer_counts()
                self._flush()
                if self._steps:
                    for update in self._engine.step():
                        self._report(update)
                if self._profile and time.monotonic() > self._profile[0]:
                    self._profile[1]()
                self._flush()
        except EngineDeadError as error:
            self._stop(error)
        finally:
            self._stop()

    @property
    def _steps(self) -> bool:
        return self._engine.busy and not self._trainer.holds_steps

    def _stop(self, cause: Exception | None = None) -> None:
        """The server learns of it now, and not when the engine has closed, which may hang."""
        if cause and not self._stopped.is_set():
            logger.error("%s", cause)
        self._stopped.set()
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def _watch(self) -> None:
        """An empty frame is a pulse. The server takes their absence for a hang."""
        while not self._stopped.wait(self._pulse_seconds):
            try:
                self._engine.check_health()
            except EngineDeadError as error:
                self._stop(error)
            if self._watchdog.has_moved():
                with suppress(RuntimeError):  # The interpreter is exiting.
                    self._send([])

    def _follow_orders(self) -> None:
        patience = max(0, self._next_count - time.monotonic()) if self._counting else IDLE_SECONDS
        with suppress(Empty):
            action = self._inbox.get(block=not self._steps, timeout=patience)
            deadline = time.monotonic() + ORDERS_SECONDS
            action()
            while time.monotonic() < deadline:
                self._inbox.get_nowait()()

    def _follow_trainer(self) -> None:
        if self._trainer.queue:
            quiet = all(running.allows_updates for running in self._running.values())
            self._news += self._trainer.follow(quiet=quiet)
        if self._held and not self._trainer.holds_new_requests:
            for number in list(self._held):
                self._start(number, *self._held.pop(number))

    def _take_trainers_order(self, number: int, order: wire.Train) -> None:
        if order.action == "report":
            self._news.append((number, self._trainer.report()))
            return
        self._trainer.queue.append((number, order))
        for running in self._running.values() if order.mode == "abort" else ():
            if not running.allows_updates:
                self._end(running.number, cancelled=True)
                self._news.append((running.number, wire.Refused("a trainer has aborted it", 503)))

    def _read(self, frames: Iterator[bytes]) -> None:
        decode = msgspec.msgpack.Decoder(tuple[int, wire.Order]).decode
        entries: dict[int, dict[str, bytes]] = {}
        try:
            for number, order in map(decode, frames):
                match order:
                    case wire.Entry(name, data):
                        entries.setdefault(number, {})[name] = data
                    case wire.Run():
                        self._prepare(number, order, entries.pop(number, {}))
                    case wire.Cancel() | wire.Move():
                        entries.pop(number, None)
                        self._inbox.put(partial(self._end, number, order == wire.Cancel()))
                    case wire.Count():
                        self._inbox.put(partial(self._count, number))
                    case wire.Profile():
                        self._inbox.put(partial(self._start_profile, number, order))
                    case wire.Train():
                        self._inbox.put(partial(self._take_trainers_order, number, order))
        finally:
            self._stopped.set()

    def _prepare(self, number: int, order: wire.Run, entries: Entries) -> None:
        try:
            if order.prepared:
                outcome = pickle.loads(order.prepared)
            else:
                outcome = prepare(self._engine.prompt_encoder, order.job)
        except Exception as error:
            outcome = wire.Refused.of(error)
        if isinstance(outcome, Prepared):
            self._inbox.put(partial(self._start, number, order.job, outcome, entries))
        else:
            self._send([(number, outcome)])

    def _start(self, number: int, job: wire.Job, prepared: Prepared, entries: Entries) -> None:
        prompt, prefills = prepared.prompt, job.task == "prefill"
        if self._trainer.holds_new_requests:
            self._held[number] = job, prepared, entries
            return
        if self._trainer.unready:
            self._news.append((number, wire.Refused(self._trainer.unready, 503)))
            return
        try:
            if job.task == "encode":
                self._export(number, self._engine.export_media(prompt))
                return
            request_id = self._engine.submit(
                prompt,
                PREFILL_ONLY if prefills else prepared.params,
                stream=job.stream,
                resume=job.resume,
                entries=entries,
                owner=job.owner or None,
            )
        except EngineDeadError:
            raise
        except Exception as error:
            self._news.append((number, wire.Refused.of(error)))
            return
        self._request_ids[number] = request_id
        allows_updates = prepared.params.allow_weight_updates
        self._running[request_id] = _Running(number, prompt, prefills, allows_updates)
        if job.stream:
            self._news.append((number, wire.Started(list(prompt.token_ids))))

    def _end(self, number: int, cancelled: bool) -> None:
        self._held.pop(number, None)
        if (request_id := self._request_ids.get(number)) is not None:
            self._running[request_id].cancelled |= cancelled
            self._engine.abort(request_id)

    def _report(self, update: Update) -> None:
        running, result = self._running[update.request_id], update.result
        # An abort lets out text that was held back, and that the next engine may yet take back.
        if update.delta and update.delta.finish_reason != "abort":
            self._news.append((running.number, wire.shortened(update.delta)))
        if result is None:
            return
        del self._running[update.request_id], self._request_ids[running.number]
        if running.cancelled:
            return
        if result.error:
            self._news.append((running.number, wire.Refused(result.error)))
        elif running.prefills or any(each.finish_reason == "abort" for each in result.outputs):
            collect = self._engine.export_state(running.prompt, result.outputs)
            self._export(running.number, collect, result.num_cached_tokens)
        else:
            self._news.append((running.number, wire.Done.of(result)))

    def _export(self, number: int, collect: Callable[[], Entries], cached_tokens: int = 0) -> None:
        def send() -> None:
            entries: Entries = {}
            try:
                entries = collect()
            except Exception:
                logger.exception("state could not be exported, so the next engine computes it")
            for name, data in entries.items():
                self._send([(number, wire.Entry(name, data))]).result()
            self._send([(number, wire.State(cached_tokens))])

        self._flush()
        self._exporter.submit(send)

    def _count(self, number: int) -> None:
        self._counting.append(number)

    def _answer_counts(self) -> None:
        """Anyone may ask for metrics, and counting a long queue takes time from the steps."""
        if self._counting and time.monotonic() >= self._next_count:
            began, counters = time.thread_time(), wire.Counters(self._engine.stats())
            self._next_count = time.monotonic() + (time.thread_time() - began) / COUNTING_SHARE
            self._news += [(number, counters) for number in self._counting]
            self._counting = []

    def _start_profile(self, number: int, order: wire.Profile) -> None:
        import torch

        if self._profile:
            self._news.append((number, wire.Refused("a trace is being recorded already")))
            return
        profiler = torch.profiler.profile()

        def finish() -> None:
            self._profile = None
            profiler.stop()
            profiler.export_chrome_trace(order.path)
            self._count(number)

        profiler.start()
        self._profile = time.monotonic() + order.seconds, finish

    def _flush(self) -> None:
        if self._news:
            self._send(self._news)
            self._news = []

    def _send(self, news: wire.News) -> Future[None]:
        return self._writer.submit(self._channel.sendall, wire.frame(news))


def introduce(engine: Engine, *, clustered: bool) -> wire.Hello:
    settings = engine.settings
    per_rank = settings.model_dump(
        include={"max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"}
    )
    info = wire.Info(
        **settings.model_dump(include={"model", "max_model_len"}),
        **{name: limit * settings.data_parallel_size for name, limit in per_rank.items()},
    )
    if clustered:  # Only then is it worth hashing the weights.
        info.model_identity, info.state_identity = engine.model_identity, engine.state_identity
    try:
        encoder = pickle.dumps(engine.prompt_encoder)
    except Exception as error:  # A plugin's chat format may hold anything.
        logger.warning("long prompts will slow the step: their encoder has no pickle (%s)", error)
        encoder = None
    vocabulary = [*map(engine.token_bytes, range(engine.architecture.vocab_size))]
    return wire.Hello(wire.Ready(info, vocabulary), encoder)


def main() -> None:
    channel = connect_to_parent()
    frames = read_frames(channel)
    start = msgspec.msgpack.decode(next(frames), type=wire.Start)
    try:
        llm = LLM(config=os.devnull, **start.settings)  # The server has read any settings file.
    except StartupError as error:
        channel.sendall(wire.frame(wire.Refused(str(error))))
        return
    with llm:
        channel.sendall(wire.frame(introduce(llm.engine, clustered=start.clustered)))
        Worker(llm.engine, channel, start.hang_seconds).serve(frames)


if __name__ == "__main__":
    main()
