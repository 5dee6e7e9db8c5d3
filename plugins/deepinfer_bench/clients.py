"""Streaming clients of a server's /v1/completions, which time each token."""

from __future__ import annotations

import asyncio
import json
import random
import time
from dataclasses import dataclass
from typing import Any

import aiohttp

from deepinfer_core.api import SettingsError

# Ordinary tokens in every vocabulary, and enough that no two prompts share a page.
TOKEN_IDS = range(100, 250)


@dataclass(frozen=True)
class Workload:
    input_tokens: int
    output_tokens: int
    turns: int
    """Each turn's prompt is the last one, its output, and `input_tokens` more."""
    long_prompt_tokens: int
    """If not 0, one prompt of this length arrives as soon as the streams are under way."""


@dataclass(frozen=True)
class Timing:
    sent: float
    arrivals: list[float]
    """When each chunk with tokens came."""
    output_tokens: int
    earlier_tokens: int
    """Those of its prompt that an earlier turn had."""
    cached_tokens: int


def random_prompt(length: int) -> list[int]:
    """No seed: a server that outlives the benchmark would have the prompts cached."""
    return random.choices(TOKEN_IDS, k=length)


async def drive(
    url: str, api_key: str | None, work: Workload, count: int, *, clients: int = 0, rate: float = 0
) -> list[Timing]:
    """Hold `count` conversations: by `clients` at a time, or with Poisson arrivals at `rate`."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=aiohttp.ClientTimeout(),
    ) as session:
        run = _Run(session, url, work, min(count, clients or 1))
        unsent = iter(range(count))

        async def client() -> None:
            for _ in unsent:
                await run.converse()

        try:
            async with asyncio.TaskGroup() as tasks:
                if work.long_prompt_tokens:
                    tasks.create_task(run.interrupt())
                for _ in range(clients):
                    tasks.create_task(client())
                for _ in () if clients else unsent:
                    tasks.create_task(run.converse())
                    await asyncio.sleep(random.expovariate(rate))
        except* (aiohttp.ClientError, SettingsError) as errors:
            raise SettingsError(f"a request to {url} failed: {errors.exceptions[0]}") from None
    return run.timings


class _Run:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, work: Workload, first_wave: int
    ) -> None:
        self.timings: list[Timing] = []
        self._session, self._url, self._work = session, f"{url}/v1/completions", work
        self._unstarted, self._under_way = first_wave, asyncio.Event()

    async def converse(self) -> None:
        history: list[int] = []
        for turns_left in reversed(range(self._work.turns)):
            prompt, sent = history + random_prompt(self._work.input_tokens), time.perf_counter()
            events, arrivals = await self._complete(prompt, self._work.output_tokens)
            usage = _parse(events[-1])["usage"]
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
            self.timings.append(
                Timing(sent, arrivals, usage["completion_tokens"], len(history), cached)
            )
            if turns_left:
                choices = [_parse(event)["choices"][0] for event in events[:-1]]
                history = prompt + [token for choice in choices for token in choice["token_ids"]]

    async def interrupt(self) -> None:
        await self._under_way.wait()
        await self._complete(random_prompt(self._work.long_prompt_tokens), 1)

    async def _complete(self, prompt: list[int], tokens: int) -> tuple[list[bytes], list[float]]:
        """Return the chunks, unparsed: a client that parsed each would be the bottleneck."""
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body["return_token_ids"] = True  # Or a token that spells nothing would have no chunk.
        pieces: list[bytes] = []
        arrivals: list[float] = []
        async with self._session.post(self._url, json=body) as response:
            async for piece in response.content.iter_any():
                if not pieces and (unstarted := self._unstarted - 1) >= 0:
                    self._unstarted = unstarted
                    if not unstarted:
                        self._under_way.set()
                pieces.append(piece)
                arrivals += [time.perf_counter()] * piece.count(b"data: ")
        *events, last = b"".join(pieces).strip().split(b"\n\n")
        if last != b"data: [DONE]":
            raise SettingsError(f"HTTP {response.status}, {last[:500].decode(errors='replace')}")
        # The first chunk opens the stream, and the last two are the usage and the end.
        return events, arrivals[1 : len(events) - 1] or arrivals[:1]


def _parse(event: bytes) -> Any:
    return json.loads(event.removeprefix(b"data: "))
