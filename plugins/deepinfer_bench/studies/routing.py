"""Simulate 64 saturated engines behind the router's own balancer.

Each client sends its next request when its last one ends. Lengths are log-normal, and no prompts
share a prefix. Perfect balance is one prefill engine and one decode engine, each 32 times as
large. The engines' costs are assumptions, chosen so that both halves saturate together.
"""

from __future__ import annotations

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Iterator

from deepinfer_serve.balancer import Balancer, Claim, Member
from deepinfer_serve.wire import Info, Measured, Role, Stage

ENGINES_PER_ROLE = 32
MEDIAN_INPUT, MEDIAN_OUTPUT, SIGMA, MAX_LENGTH = 8_000, 600, 1.2, 1 << 20
MAX_NUM_SEQS, MAX_NUM_BATCHED_TOKENS, KV_CACHE_TOKENS = 128, 16_384, 8_000_000
PREFILL_TOKENS_PER_SECOND = 60_000
STEP_SECONDS, SECONDS_PER_SEQUENCE, SECONDS_PER_CONTEXT_TOKEN = 10e-3, 50e-6, 5e-9
# Enough to fill every decode engine, with four more requests for each prefill engine.
CLIENTS_PER_PAIR = MAX_NUM_SEQS + 4
TICK_SECONDS = 0.05
"""Also the time that a job takes to reach its engine."""

Job = tuple[Claim, int]
"""A claim, and the length that its output will have."""


class RoundRobin(Balancer):
    def __init__(self) -> None:
        super().__init__()
        self._turns = {stage: itertools.count() for stage in self.waiting}

    def choose(self, claim: Claim) -> Member:
        members = self.serving(claim.stage)
        return members[next(self._turns[claim.stage]) % len(members)]


class PrefillEngine:
    def __init__(self, size: int) -> None:
        self.queue = deque[Job]()
        self._rate, self._progress = size * PREFILL_TOKENS_PER_SECOND, 0.0

    def tick(self) -> Iterator[Job]:
        self._progress += self._rate * TICK_SECONDS
        while self.queue and self._progress >= self.queue[0][0].prompt.tokens:
            self._progress -= self.queue[0][0].prompt.tokens
            yield self.queue.popleft()
        if not self.queue:
            self._progress = 0


class DecodeEngine:
    def __init__(self, size: int) -> None:
        self.queue, self.generated = deque[Job](), 0.0
        self._size, self._order = size, itertools.count()
        self._running: list[tuple[float, int, Claim, int]] = []
        self._steps = self._context = 0.0

    def tick(self) -> Iterator[Job]:
        while self.queue and len(self._running) < self._size * MAX_NUM_SEQS:
            claim, output = self.queue.popleft()
            heapq.heappush(self._running, (self._steps + output, next(self._order), claim, output))
            self._context += claim.prompt.tokens
        count = len(self._running)
        load = count * SECONDS_PER_SEQUENCE + self._context * SECONDS_PER_CONTEXT_TOKEN
        steps = TICK_SECONDS / (STEP_SECONDS + load / self._size)
        self._steps += steps
        self._context += steps * count
        self.generated += steps * count
        while self._running and self._running[0][0] <= self._steps:
            end, _, claim, output = heapq.heappop(self._running)
            self._context -= claim.prompt.tokens + output + self._steps - end
            self.generated -= self._steps - end
            yield claim, output

    def report(self, balancer: Balancer) -> None:
        for end, _, claim, output in self._running:
            length = claim.prompt.tokens + int(output - (end - self._steps))
            balancer.grow(claim, length - claim.tokens)


def throughput(
    balancer: Balancer, pairs: int, warm_up: int, seconds: int, *, pooled: bool = False
) -> float:
    """Return the output tokens per second after the warm-up."""
    count, size = (1, pairs) if pooled else (pairs, 1)
    engines: dict[str, PrefillEngine | DecodeEngine] = {}
    on_their_way, lengths = deque[Job](), random.Random(0)
    roles: tuple[Role, ...] = "prefill", "decode"
    for role in roles:
        kind = PrefillEngine if role == "prefill" else DecodeEngine
        limits = MAX_LENGTH, MAX_NUM_SEQS, MAX_NUM_BATCHED_TOKENS, KV_CACHE_TOKENS
        for index in range(count):
            engines[f"{role}{index}"] = kind(size)
            balancer.add(Member(f"{role}{index}", Info("model", *limits, role=role)))
    decoders = [engine for engine in engines.values() if isinstance(engine, DecodeEngine)]

    def length(median: int) -> int:
        return min(math.ceil(lengths.lognormvariate(math.log(median), SIGMA)), MAX_LENGTH)

    def send(stage: Stage, prompt: Measured, output: int) -> None:
        balancer.claim(Claim(stage, prompt, lambda claim: on_their_way.append((claim, output))))

    def send_new() -> None:
        send("prefill", Measured(length(MEDIAN_INPUT), 0, []), length(MEDIAN_OUTPUT))

    def run(seconds: int) -> float:
        for _ in range(seconds):
            for _ in range(round(1 / TICK_SECONDS)):
                while on_their_way:
                    claim, output = on_their_way.popleft()
                    assert claim.member
                    engines[claim.member.name].queue.append((claim, output))
                for claim, output in [job for each in engines.values() for job in each.tick()]:
                    balancer.release(claim)
                    send("decode", claim.prompt, output) if claim.stage == "prefill" else send_new()
            for engine in decoders:
                engine.report(balancer)
        return sum(engine.generated for engine in decoders)

    for _ in range(pairs * CLIENTS_PER_PAIR):
        send_new()
    before = run(warm_up)
    return (run(seconds) - before) / seconds


def shares_of_perfect(
    pairs: int = ENGINES_PER_ROLE, warm_up: int = 200, seconds: int = 600
) -> list[float]:
    """Return the share of the router's balancer, and that of round-robin."""
    course = pairs, warm_up, seconds
    perfect = throughput(RoundRobin(), *course, pooled=True)
    return [throughput(kind(), *course) / perfect for kind in (Balancer, RoundRobin)]
