"""Which engine gets which work. It knows no socket and no clock, so a simulation can drive it."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import get_args

from deepinfer_serve.wire import BLOCK_TOKENS, Info, Measured, Stage

# A prefill engine is given work for this many steps. The rest waits here, for whichever is free.
QUOTA_STEPS = 2
# While others wait, an engine lets one owner keep one in so many of its rows.
SHARES = 4


@dataclass(eq=False)
class Member:
    """An engine, with the work that it has from this balancer."""

    name: str
    info: Info
    up: bool = True
    tokens: int = 0
    """By its role: queued image tokens, queued uncached tokens, or the length of all it runs."""
    requests: Counter[str] = field(default_factory=Counter)
    """By owner."""
    sequences: int = 0
    blocks: OrderedDict[int, None] = field(default_factory=OrderedDict)
    """A guess at its prefix cache: the blocks of the prompts that it was last given."""

    @cached_property
    def stage(self) -> Stage:
        return "decode" if self.info.role == "all" else self.info.role

    def has_room_for(self, owner: str) -> bool:
        """The engine takes rows back from a request with many outputs, and from a large owner."""
        share = -(-self.info.max_num_seqs // SHARES)
        kept = (
            count if other in ("", owner) else min(count, share)
            for other, count in self.requests.items()
        )
        return sum(kept) < self.info.max_num_seqs

    def uncached(self, prompt: Measured) -> int:
        # A prompt is forgotten from its end, so the blocks that are known come first.
        cached = bisect_left(prompt.blocks, True, key=lambda block: block not in self.blocks)
        return prompt.tokens - cached * BLOCK_TOKENS

    def remember(self, prompt: Measured) -> None:
        for block in reversed(prompt.blocks):
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        while len(self.blocks) * BLOCK_TOKENS > self.info.kv_cache_tokens:
            self.blocks.popitem(last=False)


@dataclass(eq=False)
class Claim:
    """One stage of one request."""

    stage: Stage
    prompt: Measured
    granted: Callable[[Claim], None]
    sequences: int = 1
    generated: int = 0
    """How many tokens its outputs had on an earlier engine."""
    owner: str = ""
    member: Member | None = None
    tokens: int = 0


class _Queue:
    """Owners take turns, and each one's claims go in order."""

    def __init__(self) -> None:
        self._lines: OrderedDict[str, OrderedDict[Claim, None]] = OrderedDict()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Claim]:
        return chain.from_iterable(self._lines.values())

    def heads(self) -> Iterator[Claim]:
        return (next(iter(line)) for line in self._lines.values())

    def add(self, claim: Claim) -> None:
        self._lines.setdefault(claim.owner, OrderedDict())[claim] = None
        self._length += 1

    def take(self, claim: Claim) -> None:
        self._lines.move_to_end(claim.owner)
        self.discard(claim)

    def discard(self, claim: Claim) -> None:
        if (line := self._lines.get(claim.owner)) and claim in line:
            del line[claim]
            self._length -= 1
            if not line:
                del self._lines[claim.owner]


class Balancer:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.waiting: dict[Stage, _Queue] = {stage: _Queue() for stage in get_args(Stage)}

    def serving(self, stage: Stage) -> list[Member]:
        return [member for member in self.members.values() if member.up and member.stage == stage]

    def add(self, member: Member) -> None:
        self.members[member.name] = member
        self._dispatch()

    def claim(self, claim: Claim) -> None:
        self.waiting[claim.stage].add(claim)
        self._dispatch()

    def grow(self, claim: Claim, tokens: int) -> None:
        """Take note of tokens that a running claim has generated."""
        assert claim.member
        claim.tokens += tokens
        claim.member.tokens += tokens

    def release(self, claim: Claim) -> None:
        self.waiting[claim.stage].discard(claim)
        if claim.member:
            claim.member.tokens -= claim.tokens
            claim.member.requests -= Counter([claim.owner])
            claim.member.sequences -= claim.sequences
        self._dispatch()

    def choose(self, claim: Claim) -> Member | None:
        """Return the best engine for a claim, or None if it should wait."""
        members, prompt = self.serving(claim.stage), claim.prompt

        def quota_left(member: Member) -> int:
            return QUOTA_STEPS * member.info.max_num_batched_tokens - member.tokens

        def fullness(member: Member) -> float:
            rows = (member.sequences + claim.sequences) / member.info.max_num_seqs
            return rows + (member.tokens + member.uncached(prompt)) / member.info.kv_cache_tokens

        if claim.stage == "encode":
            return min(members, key=lambda member: member.tokens, default=None)
        if claim.stage == "prefill":
            # A prefilled request waits with its state in memory, so make no more than can go on.
            if len(self.waiting["decode"]) > len(self.serving("decode")):
                return None
            free = [member for member in members if quota_left(member) > 0]
            return max(free, key=lambda m: quota_left(m) - m.uncached(prompt), default=None)
        free = [member for member in members if member.has_room_for(claim.owner)]
        return min(free, key=fullness, default=None)

    def _next_match(self, queue: _Queue) -> tuple[Claim, Member] | None:
        for claim in queue.heads():
            if member := self.choose(claim):
                return claim, member
        return None

    def _dispatch(self) -> None:
        for queue in reversed(self.waiting.values()):
            while match := self._next_match(queue):
                claim, member = match
                queue.take(claim)
                claim.member, claim.tokens = member, _cost(claim, member)
                member.tokens += claim.tokens
                member.requests[claim.owner] += 1
                member.sequences += claim.sequences
                member.remember(claim.prompt)
                claim.granted(claim)


def _cost(claim: Claim, member: Member) -> int:
    if claim.stage == "encode":
        return claim.prompt.image_tokens
    if claim.stage == "prefill":
        return member.uncached(claim.prompt)
    return claim.prompt.tokens + claim.generated
