"""The engine's own process. One thread reads and tokenises, one steps, and one writes."""

from __future__ import annotations

import hashlib
import logging
import os
import signal
import socket
import sys
import threading
import time
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import msgspec

from deepinfer_core import LLM
from deepinfer_core.api import (
    Engine,
    Entries,
    Prompt,
    RequestError,
    SamplingParams,
    StartupError,
    Update,
)
from deepinfer_core.api.openai import RequestParser
from deepinfer_serve import wire
from deepinfer_serve.images import require_inline

logger = logging.getLogger("deepinfer")

PREFILL_ONLY = SamplingParams(max_tokens=1, temperature=0)
IDLE_SECONDS = 0.1


@dataclass
class _Running:
    number: int
    prompt: Prompt
    prefills: bool
    cancelled: bool = False


class Worker:
    def __init__(self, engine: Engine, channel: socket.socket) -> None:
        self._engine, self._channel = engine, channel
        self._parser = RequestParser(SamplingParams())
        self._inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._writer, self._exporter = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._news: list[tuple[int, wire.Event]] = []
        self._running: dict[int, _Running] = {}
        self._request_ids: dict[int, int] = {}
        self._profile: tuple[float, Callable[[], None]] | None = None

    def serve(self, frames: Iterator[bytes]) -> None:
        """Return once the server has closed the channel, or has died."""
        threading.Thread(target=self._read, args=(frames,), daemon=True).start()
        while True:
            with suppress(Empty):
                action = self._inbox.get(block=not self._engine.busy, timeout=IDLE_SECONDS)
                while action:
                    action()
                    action = self._inbox.get_nowait()
                return
            self._flush()
            if self._engine.busy:
                for update in self._engine.step():
                    self._report(update)
            if self._profile and time.monotonic() > self._profile[0]:
                self._profile[1]()
            self._flush()

    def _read(self, frames: Iterator[bytes]) -> None:
        decode = msgspec.msgpack.Decoder(tuple[int, wire.Order]).decode
        try:
            for number, order in map(decode, frames):
                match order:
                    case wire.Run(job):
                        self._prepare(number, job)
                    case wire.Cancel() | wire.Move():
                        self._inbox.put(partial(self._end, number, order == wire.Cancel()))
                    case wire.Count():
                        self._inbox.put(partial(self._count, number))
                    case wire.Profile():
                        self._inbox.put(partial(self._start_profile, number, order))
        finally:
            self._inbox.put(None)

    def _prepare(self, number: int, job: wire.Job) -> None:
        try:
            body = wire.parse_object(job.body)
            request = self._parser.parse(job.url, body)
            require_inline(body.get("messages") or [])
            prompt = request.encode(self._engine)
            if job.task == "measure":
                self._send([(number, measure(prompt))])
            else:
                self._inbox.put(partial(self._start, number, job, prompt, request.params))
        except Exception as error:
            self._send([(number, _refusal(error))])

    def _start(self, number: int, job: wire.Job, prompt: Prompt, params: SamplingParams) -> None:
        prefills = job.task == "prefill"
        try:
            if job.task == "encode":
                self._export(number, self._engine.export_media(prompt))
                return
            request_id = self._engine.submit(
                prompt,
                PREFILL_ONLY if prefills else params,
                stream=job.stream,
                resume=job.resume,
                entries=job.entries,
            )
        except Exception as error:
            self._news.append((number, _refusal(error)))
            return
        self._request_ids[number] = request_id
        self._running[request_id] = _Running(number, prompt, prefills)
        if job.stream:
            self._news.append((number, wire.Started(list(prompt.token_ids))))

    def _end(self, number: int, cancelled: bool) -> None:
        if (request_id := self._request_ids.get(number)) is not None:
            self._running[request_id].cancelled |= cancelled
            self._engine.abort(request_id)

    def _report(self, update: Update) -> None:
        running, result = self._running[update.request_id], update.result
        # An abort lets out text that was held back, and that the next engine may yet take back.
        if update.delta and update.delta.finish_reason != "abort":
            self._news.append((running.number, wire.Delta(update.delta)))
        if result is None:
            return
        del self._running[update.request_id], self._request_ids[running.number]
        cut_short = any(output.finish_reason == "abort" for output in result.outputs)
        if result.error:
            self._news.append((running.number, wire.Refused(result.error)))
        elif (running.prefills or cut_short) and not running.cancelled:
            collect = self._engine.export_state(running.prompt, result.outputs)
            self._export(running.number, collect, result.num_cached_tokens)
        else:
            self._news.append((running.number, wire.Done(result)))

    def _export(self, number: int, collect: Callable[[], Entries], cached_tokens: int = 0) -> None:
        def send() -> None:
            entries: Entries = {}
            try:
                entries = collect()
            except Exception:
                logger.exception("state could not be exported, so the next engine computes it")
            self._send([(number, wire.State(dict(entries), cached_tokens))])

        self._flush()
        self._exporter.submit(send)

    def _count(self, number: int) -> None:
        self._news.append((number, wire.Counters(self._engine.stats())))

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

    def _send(self, news: list[tuple[int, wire.Event]]) -> None:
        self._writer.submit(self._channel.sendall, wire.frame(news))


def measure(prompt: Prompt) -> wire.Measured:
    chain, blocks = hashlib.blake2b(digest_size=8), []
    for end in range(wire.BLOCK_TOKENS, len(prompt.token_ids) + 1, wire.BLOCK_TOKENS):
        start = end - wire.BLOCK_TOKENS
        chain.update(array("q", prompt.token_ids[start:end]))
        chain.update(b"".join(media.digest for media in prompt.media if start <= media.start < end))
        blocks.append(int.from_bytes(chain.digest()))
    image_tokens = sum(media.length for media in prompt.media)
    return wire.Measured(len(prompt.token_ids), image_tokens, blocks)


def _refusal(error: Exception) -> wire.Refused:
    message = str(error)
    if not isinstance(error, RequestError):
        logger.error("a request failed before it could run", exc_info=error)
        message = f"the request could not be prepared: {type(error).__name__}"
    return wire.Refused(message.encode(errors="replace").decode())


def _frames(channel: socket.socket) -> Iterator[bytes]:
    with channel.makefile("rb") as file, suppress(ConnectionError):
        while length := int.from_bytes(file.read(wire.LENGTH_BYTES)):
            yield file.read(length)


def _describe(engine: Engine, *, clustered: bool) -> wire.Ready:
    settings = engine.settings
    per_rank = settings.model_dump(
        include={"max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"}
    )
    info = wire.Info(
        **settings.model_dump(include={"model", "max_model_len"}),
        **{name: limit * settings.data_parallel_size for name, limit in per_rank.items()},
        architecture=type(engine.architecture).__name__,
        identity=engine.state_identity if clustered else None,
    )
    return wire.Ready(info, [*map(engine.token_bytes, range(engine.architecture.vocab_size))])


def main() -> None:
    # A signal to the whole group is for the server, which needs this process in order to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO)
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)  # Its end must be this process's end.
    frames = _frames(channel)
    settings, clustered = msgspec.msgpack.decode(next(frames), type=tuple[dict[str, Any], bool])
    try:
        llm = LLM(config=os.devnull, **settings)  # The server has read any settings file.
    except StartupError as error:
        channel.sendall(wire.frame(wire.Refused(str(error))))
        return
    with llm:
        channel.sendall(wire.frame(_describe(llm.engine, clustered=clustered)))
        Worker(llm.engine, channel).serve(frames)


if __name__ == "__main__":
    main()
