"""Cuts an exchange into rounds, so that no routing can swell a rank's scratch memory.

All ranks may send all their tokens to one. But in a round, a rank takes in only about as many picks
as the largest pass so far has had on one rank. Start-up runs the largest pass there can be, in
which some rank must receive that many, so the memory that it measures holds for any routing.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from deepinfer_core.api import Ranks

MIN_LIMIT = 4096


class Round(NamedTuple):
    picks: Tensor
    """Those that this rank sends, by rising slot. A pick's number is token * k + its column."""
    sent: list[int]
    received: list[int]
    """How many go to each rank, and come from each."""


class Rounds:
    """All ranks make the same calls, so they agree on `limit`, and on the number of rounds."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.limit = MIN_LIMIT
        """The picks that a rank may receive in a round. Rounding can add one for each sender."""

    def of_tokens(self, tokens: int, picks_each: int) -> list[range]:
        """Cut a pass of fixed shapes into runs, where a rank receives so many picks a token."""
        count = -(-tokens // max(1, self.limit // picks_each))
        return [range(i * tokens // count, (i + 1) * tokens // count) for i in range(count)]

    def of_picks(self, slots: Tensor, slot_starts: Tensor) -> list[Round]:
        """`slots` is [T, k], with -1 for padding. `slot_starts` has each rank's first, and the end.

        The host waits here for the counts.
        """
        order, counts = self.sort(slots, slot_starts)
        return self.cut(order, counts.tolist())

    def of_nothing(self, device: torch.device) -> list[Round]:
        """`of_picks` for a rank that has none."""
        size = self._ranks.size
        counts = self._ranks.exchange(torch.zeros(size, size, dtype=torch.int64, device=device))()
        return self.cut(torch.empty(0), counts.tolist())

    def sort(self, slots: Tensor, slot_starts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the picks by rising slot, and how many each rank has for each. Nothing waits."""
        ordered, order = slots.flatten().sort(stable=True)
        own = torch.searchsorted(ordered, slot_starts).diff()
        return order, self._ranks.exchange(own.repeat(self._ranks.size, 1))()

    def cut(self, order: Tensor, counts: list[list[int]]) -> list[Round]:
        """A round reaches few of a rank's experts, whose weights the next does not read again."""
        ranks = self._ranks
        self.limit = max(self.limit, *map(sum, counts))

        totals = [sum(column) for column in zip(*counts, strict=True)]
        outgoing, incoming = counts[ranks.rank], [row[ranks.rank] for row in counts]
        padding = len(order) - sum(outgoing)
        starts = list(accumulate(outgoing, initial=padding))
        rounds = []
        for index in range(max(1, -(-max(totals) // self.limit))):
            runs = self._shares(outgoing, totals, index)
            arriving = self._shares(incoming, [totals[ranks.rank]] * ranks.size, index)
            if max(totals) <= self.limit:
                picks = order[padding:]
            else:
                parts = zip(starts, runs, strict=False)
                picks = torch.cat([order[at + run.start : at + run.stop] for at, run in parts])
            rounds.append(Round(picks, list(map(len, runs)), list(map(len, arriving))))
        return rounds

    def _shares(self, counts: Sequence[int], totals: Sequence[int], index: int) -> list[range]:
        """Return which of each count's picks go in a round. Its receiver has `total` to take in."""

        def done(count: int, total: int, rounds: int) -> int:
            return min(count, count * rounds * self.limit // max(total, 1))

        pairs = zip(counts, totals, strict=True)
        return [range(done(*pair, index), done(*pair, index + 1)) for pair in pairs]
