"""Admission: the places and the memory that requests hold, and each client's share of them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from deepinfer_serve.errors import Refusal, unavailable
from deepinfer_serve.limits import Limits

SHUTTING_DOWN = "the server is shutting down"
# A request is not charged for this much, so that large ones never keep a small one out.
FREE_BYTES = 128 << 10


class Quota:
    """Half of it is kept in equal parts for the clients, and the rest is for whoever comes."""

    def __init__(self, total: int, clients: Sequence[str]) -> None:
        self._total = total
        self._reserved = total // (2 * len(clients))
        self._held = dict.fromkeys(clients, 0)
        self._committed = self._reserved * len(clients)
        self.most_for_one = total - self._committed + self._reserved

    def change(self, client: str, amount: int) -> bool:
        """Take more, or give some back. Return False, and take nothing, if there is no room."""
        before = self._held[client]
        growth = max(before + amount, self._reserved) - max(before, self._reserved)
        if self._committed + growth > self._total:
            return False
        self._held[client] += amount
        self._committed += growth
        return True


class Gate:
    def __init__(self, limits: Limits, clients: Sequence[str]) -> None:
        self.draining = False
        self.tickets: set[Ticket] = set()
        self.places = Quota(limits.max_requests, clients)
        self.memory = Quota(limits.max_memory_bytes, clients)

    def check(self) -> None:
        if self.draining:
            raise unavailable(SHUTTING_DOWN)

    @asynccontextmanager
    async def enter(self, client: str | None) -> AsyncIterator[Ticket]:
        """Hold a ticket for one request. A router's job has no client, and is not limited here."""
        self.check()
        try:
            async with asyncio.timeout(None) as deadline:
                self.tickets.add(ticket := Ticket(self, client, deadline))
                try:
                    yield ticket
                finally:
                    self.tickets.remove(ticket)
                    ticket.give_back()
        except TimeoutError:
            if deadline.expired():
                raise unavailable(SHUTTING_DOWN) from None
            raise

    def end_requests(self) -> None:
        """Answer every open request with a 503."""
        for ticket in self.tickets:
            ticket.deadline.reschedule(0)


@dataclass(eq=False)
class Ticket:
    """What one request holds."""

    gate: Gate
    client: str | None
    deadline: asyncio.Timeout
    has_place: bool = False
    nbytes: int = 0

    def take_place(self) -> None:
        """A request takes one only when its body has come, so slow senders hold none."""
        self.gate.check()
        if self.client is not None:
            self.has_place = self.gate.places.change(self.client, 1)
            if not self.has_place:
                raise Refusal(429, "too many requests are running or queued (--max-requests)")

    def hold(self, nbytes: int) -> None:
        """Count more memory against this request, until it ends."""
        if self.client is None:
            return
        memory, charge = self.gate.memory, _charge(self.nbytes + nbytes)
        if charge > memory.most_for_one:
            limit = f"{memory.most_for_one >> 20:,} MiB (--max-memory-mib)"
            raise Refusal(413, f"the request needs more of the server's memory than {limit}")
        if not memory.change(self.client, charge - _charge(self.nbytes)):
            raise Refusal(429, "open requests hold all the memory that they may (--max-memory-mib)")
        self.nbytes += nbytes

    def give_back(self) -> None:
        if self.client is not None:
            self.gate.places.change(self.client, -self.has_place)
            self.gate.memory.change(self.client, -_charge(self.nbytes))


def _charge(nbytes: int) -> int:
    return max(0, nbytes - FREE_BYTES)
