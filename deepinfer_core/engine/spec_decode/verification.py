"""Which drafts a step verifies, and which of them stand.

Drafts sit in a row's history after its newest token, and the step runs them like any tokens. The
model then draws after each, over the draft that followed. Where all agreed so far, nothing has
changed; the first draw that differs is the right token; and what comes after it lies past the
sequence's end. So to refuse drafts is only to shorten the row.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from deepinfer_core.api import Batch
from deepinfer_core.engine.rows import DeviceRows
from deepinfer_core.engine.sequence import Sequence


class Verdict(NamedTuple):
    kept: Iterable[tuple[int, Sequence]]
    """The index of each draw that stands, in order, and whose token it is."""
    unused: Iterable[tuple[Sequence, int]] = ()
    """How many of the positions that were set aside for its drafts a sequence did not reach."""
    drafted: int = 0
    accepted: int = 0


class Verification:
    """One step's drafts. Without a drafter there are none, and each sequence draws once."""

    count = 0

    def widen(self, counts: Tensor, decodes: int) -> None:
        """On the device: add each sequence's drafts to its number of tokens."""

    def judge(self, batch: Batch, token_ids: Tensor) -> list[Tensor]:
        """On the device: drop the drafts that the draws refute. Return what `verdict` needs."""
        return []

    def finish(self, *, typical: bool) -> None:
        """All of the step is queued. It is typical if others of its size take as long."""

    def drafts(self, drawing: list[Sequence]) -> list[list[int]]:
        """Wait for each sequence's drafts. The forward pass keeps the device busy meanwhile."""
        return [[]] * len(drawing)

    def verdict(self, drawing: list[Sequence], judged: list[Tensor]) -> Verdict:
        return Verdict(enumerate(drawing))


def rank(chances: Tensor, rooms: Tensor) -> Tensor:
    """Number [S, K] drafts from the likeliest down, so that the first n are the best n to verify.

    Whatever the chances, a sequence's drafts come in order, and those past its room come last.
    """
    slots = torch.arange(chances.shape[1], device=chances.device)
    falling = chances.nan_to_num().clamp(min=0).cummin(dim=1).values
    by_slot = falling.masked_fill(slots >= rooms[:, None], -1).T.flatten()
    order = by_slot.argsort(descending=True, stable=True)
    return order.argsort().view(len(slots), -1).T


def judge(batch: Batch, token_ids: Tensor, rows: DeviceRows, max_drafts: int) -> Tensor:
    """Return how many of each decoding sequence's drafts are right, and shorten it to them.

    `token_ids` are the draws, not yet in the history. The last of a sequence's draws meets the
    first draft that was not verified, which gains no token but tells how good the drafter is.
    """
    decodes, tokens = batch.num_decodes, batch.num_decode_tokens
    starts = batch.query_starts[:decodes]
    verified = batch.query_starts[1 : decodes + 1] - starts - 1
    drafts = batch.history[batch.token_rows[:tokens], batch.positions[:tokens] + 1]
    agree = drafts == token_ids[:tokens]

    slots = torch.arange(max_drafts, device=starts.device)
    by_slot = agree[(starts[:, None] + slots).clamp(max=tokens - 1)] & (slots <= verified[:, None])
    right = by_slot.cumprod(dim=1).sum(dim=1)
    rows.lengths[batch.rows[:decodes]] = batch.seq_lens[:decodes] - (verified - right).clamp(min=0)
    return right
