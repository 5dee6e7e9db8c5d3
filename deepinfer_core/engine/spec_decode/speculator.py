"""Runs a drafter at the start of a step, and tells its policy what came of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deepinfer_core.api import (
    Batch,
    Budgets,
    Drafter,
    Drafting,
    Draws,
    Outcome,
    Platform,
    Sampler,
    SamplingNeeds,
)
from deepinfer_core.engine.graphs import Graphs, padded_context, padded_size
from deepinfer_core.engine.rows import DeviceRows
from deepinfer_core.engine.sequence import SchedulerOutput, Sequence, needs_of
from deepinfer_core.engine.spec_decode.verification import Verdict, Verification, judge, rank

# Without graphs a step may have any size. Past this one, its neighbours cost nearly the same.
EXACT_SIZES = 8


class DraftShape(NamedTuple):
    size: int
    context: int
    needs: SamplingNeeds


class Speculator:
    """The host settles how many drafts a step verifies, and the device whose they are."""

    def __init__(
        self,
        drafter: Drafter,
        sampler: Sampler,
        platform: Platform,
        rows: DeviceRows,
        graphs: Graphs | None,
    ) -> None:
        self.drafter, self.platform, self.rows = drafter, platform, rows
        self.policy = drafter.policy
        self._sampler, self._graphs = sampler, graphs
        # Graphs read their inputs from these fixed addresses.
        zeros = partial(torch.zeros, dtype=torch.int64, device=platform.device)
        size = padded_size(len(rows.history) - 1)
        self._layout = zeros(size, 2)
        self.ranks = zeros(size, drafter.max_drafts)
        self.budget = zeros(1)

    def propose(self, plan: SchedulerOutput) -> Verification:
        if not plan.decodes:
            return Verification()
        step = DraftedStep(self, plan, marks=[self.platform.mark()])
        budgets = self._budgets(len(plan.decodes), min(sum(plan.rooms), plan.spare_tokens))
        if len(budgets.sizes) > 1 and self.policy.wants_drafts(budgets):
            proposed = self._queue_drafts(plan, self._shape(plan))
            step.download = self.platform.download(proposed)
            step.count = self.policy.budget(budgets, proposed[2][: len(plan.decodes)])
        step.size = budgets.sizes[step.count]
        self.budget.fill_(step.count)
        step.marks.append(self.platform.mark())
        return step

    def _budgets(self, decodes: int, most: int) -> Budgets:
        def round_up(size: int) -> int:
            return size if size <= EXACT_SIZES and not self._graphs else padded_size(size)

        sizes, count = {0: round_up(decodes)}, 0
        while count < most:
            size = round_up(decodes + count + 1)
            count = min(size - decodes, most)
            sizes[count] = size
        return Budgets(decodes, sizes)

    def _shape(self, plan: SchedulerOutput) -> DraftShape:
        decodes, needs = len(plan.decodes), needs_of(plan.decodes)
        reach = max(sequence.launched for sequence in plan.decodes) + self.drafter.lookahead
        limit = self.rows.history.shape[1]
        if not self._graphs:
            return DraftShape(decodes, min(reach, limit), needs)
        return DraftShape(padded_size(decodes), padded_context(reach, limit), needs)

    def _queue_drafts(self, plan: SchedulerOutput, shape: DraftShape) -> list[Tensor]:
        decodes, size = len(plan.decodes), shape.size
        layout = np.zeros((size, 2), np.int64)
        layout[:decodes, 0] = [sequence.row for sequence in plan.decodes]
        layout[:decodes, 1] = plan.rooms
        # The drafter would write past the pages of a sequence without room.
        layout[layout[:, 1] == 0] = 0
        self._layout[:size] = self.rows.upload(layout)
        if not self._graphs:
            return self._draft(*shape)
        return self._graphs.run(("draft", shape), partial(self._draft, *shape))

    def _draft(self, size: int, context: int, needs: SamplingNeeds) -> list[Tensor]:
        """Return the drafts, their ranks, their chances and any notes."""
        table = self.rows
        rows, rooms = self._layout[:size].T.contiguous()
        positions, history = table.lengths[rows], table.history[:, :context]

        def choose(slot: int, logits: Tensor) -> Tensor:
            places = positions + (1 + slot)
            token_ids = self._sampler.draw(logits, Draws(rows, places, table.table, history, needs))
            table.append(rows, places, token_ids)
            return token_ids

        def batch(offset: int, length: int) -> Batch:
            assert offset + length <= 1 + self.drafter.lookahead
            pad = partial(torch.nn.functional.pad, pad=(0, 1))
            return table.gather(
                pad(rows),
                pad(torch.full_like(rows, length)),
                size * length,
                first_positions=pad(positions + offset),
                num_decodes=size,
                num_decode_tokens=size * length,
                chunks=(),
                max_seq_len=context,
            )

        newest = history[rows, positions].long()
        drafting = Drafting(newest, rows, positions, history, table.state, choose, batch)
        drafts = self.drafter.draft(drafting)
        token_ids = drafts.token_ids.clamp(0, table.vocab_size - 1)
        slots = torch.arange(1, 1 + self.drafter.max_drafts, device=rows.device)
        table.append(rows[:, None], positions[:, None] + slots, token_ids)
        self.ranks[:size] = rank(drafts.chances, rooms)
        notes = [] if drafts.notes is None else [drafts.notes]
        return [token_ids, self.ranks[:size], drafts.chances, *notes]


@dataclass
class DraftedStep(Verification):
    speculator: Speculator
    plan: SchedulerOutput
    marks: list[object]
    """The device's clock before and after drafting, and at the end of a typical step."""
    count: int = 0
    size: int = 0
    download: Callable[[], list[Tensor]] | None = None
    """None if the drafter did not run."""

    def widen(self, counts: Tensor, decodes: int) -> None:
        counts[:decodes] += (self.speculator.ranks[:decodes] < self.speculator.budget).sum(dim=1)

    def judge(self, batch: Batch, token_ids: Tensor) -> list[Tensor]:
        return [judge(batch, token_ids, self.speculator.rows, self.speculator.drafter.max_drafts)]

    def finish(self, *, typical: bool) -> None:
        self.marks = [*self.marks, self.speculator.platform.mark()] if typical else []

    def drafts(self, drawing: list[Sequence]) -> list[list[int]]:
        token_ids, verified, *_ = self._proposed()
        rows = zip(token_ids.tolist(), verified.tolist(), strict=True)
        return [row[:count] for row, count in rows] + [[]] * (len(drawing) - len(verified))

    def verdict(self, drawing: list[Sequence], judged: list[Tensor]) -> Verdict:
        _, verified, chances, *notes = self._proposed()
        decodes, rooms = self.plan.decodes, np.array(self.plan.rooms)
        right = judged[0].numpy()[: len(decodes)]
        accepted = np.minimum(right, verified)

        drafted = self.download is not None
        spans = [self.speculator.platform.seconds(*pair) for pair in pairwise(self.marks)]
        drafting_seconds, seconds = spans or (None, None)
        real = (rooms > 0) & drafted
        outcome = Outcome(
            sequences=len(decodes),
            size=self.size,
            seconds=seconds,
            drafting_seconds=drafting_seconds if drafted else None,
            chances=chances[real],
            notes=notes[0][real] if notes else None,
            judged=np.minimum(accepted + 1, chances.shape[1])[real],
            right=right[real],
        )
        self.speculator.policy.learn(outcome)

        firsts = (np.cumsum(verified + 1) - verified - 1).tolist()
        kept = [
            (index, sequence)
            for sequence, first, count in zip(decodes, firsts, accepted.tolist(), strict=True)
            for index in range(first, first + count + 1)
        ]
        kept += enumerate(drawing[len(decodes) :], len(decodes) + self.count)
        unused = zip(decodes, (rooms - accepted).tolist(), strict=True)
        return Verdict(kept, unused, self.count, int(accepted.sum()))

    def _proposed(self) -> list[NDArray[Any]]:
        """Return the drafts, how many of each sequence's are verified, the chances, any notes."""
        decodes = len(self.plan.decodes)
        if self.download is None:
            nothing = np.zeros((decodes, self.speculator.drafter.max_drafts), np.float32)
            return [nothing, np.zeros(decodes, np.int64), nothing]
        token_ids, ranks, *rest = (tensor.numpy()[:decodes] for tensor in self.download())
        return [token_ids, (ranks < self.count).sum(axis=1), *rest]
