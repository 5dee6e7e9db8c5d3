"""Runs the drafter before a step, verifies its drafts after, and tells its policy the outcome."""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from deepinfer_core.api import (
    Batch,
    Budgets,
    Drafter,
    Drafting,
    Draws,
    Outcome,
    Platform,
    SamplingNeeds,
)
from deepinfer_core.engine.device.coordinator import Coordinator
from deepinfer_core.engine.device.graphs import GraphBuffer, Graphs, padded_size
from deepinfer_core.engine.device.sampling import TokenSampler
from deepinfer_core.engine.device.states import SequenceStates
from deepinfer_core.engine.sequence import SchedulerOutput, needs_of
from deepinfer_core.engine.spec_decode.proposal import Proposal, Verdict

# Without graphs a step may have any size. Past this one, its neighbours cost nearly the same.
EXACT_SIZES = 8


class DraftShape(NamedTuple):
    sequences: int
    context: int
    needs: SamplingNeeds


class VerifyShape(NamedTuple):
    sequences: int


class Speculator:
    """The host settles how many drafts a step verifies, and the device whose they are.

    The model runner calls the four public methods in their order here.
    """

    def __init__(
        self,
        drafter: Drafter,
        sampler: TokenSampler,
        platform: Platform,
        states: SequenceStates,
        graphs: Graphs,
        coordinator: Coordinator,
    ) -> None:
        self.policy = drafter.policy
        self._drafter, self._sampler, self._platform = drafter, sampler, platform
        self._states, self._graphs, self._coordinator = states, graphs, coordinator
        # Graphs read and write these fixed addresses.
        zeros = partial(torch.zeros, dtype=torch.int64, device=platform.device)
        size = padded_size(len(states.lengths) - 1)
        self._layout = zeros(size, 2)
        self._drafts, self._order = zeros(2, size, drafter.max_drafts)
        self._chances, self._notes = GraphBuffer(size), GraphBuffer(size)
        self._verified, self._right = zeros(2, size)

    def propose(self, scheduled: SchedulerOutput) -> Proposal | None:
        """Before the forward pass: put drafts into the rows, if the policy expects them to pay."""
        decodes = len(scheduled.decodes)
        if not decodes:
            self._run_drafter(scheduled, wanted=False)
            return None
        marks = [self._platform.mark()]
        proposal = Proposal(
            scheduled.decodes, scheduled.rooms, self._drafter.max_drafts, marks, self._graphs.misses
        )
        budgets = self._budgets(decodes, min(sum(scheduled.rooms), scheduled.spare_tokens))
        peers = self._coordinator.peers  # A policy goes by the clock.
        wanted = len(budgets.sizes) > 1 and peers.first(self.policy.wants_drafts(budgets))
        ran = self._run_drafter(scheduled, wanted=wanted)
        proposal.typical = ran == wanted and not scheduled.prefills
        if wanted:
            chances = self._chances.read(decodes)
            proposal.count = peers.first(self.policy.budget(budgets, chances))
            self._verified[:decodes] = (self._order[:decodes] < proposal.count).sum(dim=1)
            notes = [] if self._notes.tensor is None else [self._notes.read(decodes)]
            drafted = [self._drafts[:decodes], self._verified[:decodes], chances, *notes]
            proposal.download = self._platform.download(drafted)
        proposal.size = budgets.sizes[proposal.count]
        marks.append(self._platform.mark())
        return proposal

    def add_drafts(self, proposal: Proposal, counts: Tensor) -> None:
        """Add each decoding sequence's drafts to the number of tokens that it runs."""
        if proposal.count:
            counts[: len(proposal.decodes)].add_(self._verified[: len(proposal.decodes)])

    def verify(self, proposal: Proposal) -> None:
        """After the draws: shorten each row to the drafts that they confirm."""
        if proposal.download:
            decodes = len(proposal.decodes)
            shape = VerifyShape(self._graphs.pad(decodes))
            self._graphs.run(shape, partial(self._verify, shape.sequences))
            proposal.download_right = self._platform.download([self._right[:decodes]])
        slowed = self._coordinator.held_up or self._graphs.misses > proposal.graph_misses
        typical = proposal.typical and not slowed
        proposal.marks = [*proposal.marks, self._platform.mark()] if typical else []

    def settle(self, proposal: Proposal) -> Verdict:
        """Once the step has ended: say which draws stand, and let the policy learn."""
        _, verified, chances, notes = proposal.drafted()
        right = proposal.download_right()[0].numpy() if proposal.download_right else verified
        accepted, rooms = np.minimum(right, verified), np.array(proposal.rooms)

        drafted = proposal.download is not None
        spans = [self._platform.seconds(*pair) for pair in pairwise(proposal.marks)]
        drafting_seconds, seconds = spans or (None, None)
        real = (rooms > 0) & drafted
        outcome = Outcome(
            sequences=len(proposal.decodes),
            size=proposal.size,
            seconds=seconds,
            drafting_seconds=drafting_seconds if drafted else None,
            chances=chances[real],
            notes=None if notes is None else notes[real],
            judged=np.minimum(accepted + 1, proposal.max_drafts)[real],
            right=right[real],
        )
        self.policy.learn(outcome)

        slots = np.arange(1 + proposal.max_drafts)
        stands = (slots <= accepted[:, None])[slots <= verified[:, None]]
        unused = list(zip(proposal.decodes, (rooms - accepted).tolist(), strict=True))
        return Verdict(stands.tolist(), unused, proposal.count, int(accepted.sum()))

    def _budgets(self, decodes: int, most: int) -> Budgets:
        def round_up(size: int) -> int:
            return size if size <= EXACT_SIZES and not self._graphs.enabled else padded_size(size)

        sizes, count = {0: round_up(decodes)}, 0
        while count < most:
            size = round_up(decodes + count + 1)
            count = min(size - decodes, most)
            sizes[count] = size
        return Budgets(decodes, sizes)

    def _run_drafter(self, scheduled: SchedulerOutput, *, wanted: bool) -> bool:
        """Return whether it ran. If one rank drafts, all do: its layers may have experts too."""
        graphs, decodes = self._graphs, scheduled.decodes if wanted else []
        reach = (
            max([sequence.launched for sequence in decodes], default=1) + self._drafter.lookahead
        )
        context = graphs.pad_context(reach, self._states.history.shape[1])
        shape = DraftShape(graphs.pad(len(decodes) or 1), context, needs_of(decodes))
        anyone, eager, sequences, context, *needs = self._coordinator.most(
            wanted, not graphs.enabled, shape.sequences, shape.context, *shape.needs
        )
        if not anyone:
            return False
        if not eager:
            shape = DraftShape(sequences, context, SamplingNeeds(*map(bool, needs)))

        layout = np.zeros((shape.sequences, 2), np.int64)
        layout[: len(decodes), 0] = [sequence.row for sequence in decodes]
        layout[: len(decodes), 1] = scheduled.rooms[: len(decodes)]
        # The drafter would write past the pages of a sequence without room.
        layout[layout[:, 1] == 0] = 0
        self._layout[: shape.sequences] = self._states.upload(layout)
        with self._coordinator.same_shapes(not eager):
            if eager:
                self._draft(*shape)
            else:
                graphs.run(shape, partial(self._draft, *shape))
        return True

    def _draft(self, size: int, context: int, needs: SamplingNeeds) -> None:
        states, sampler = self._states, self._sampler
        rows, rooms = self._layout[:size].T.contiguous()
        positions, history = states.lengths[rows], states.history[:, :context]

        def choose(slot: int, logits: Tensor, part: slice = slice(None)) -> Tensor:
            ahead = positions[part] + (1 + slot)
            draws = Draws(rows[part], ahead, sampler.parameters.table, history, needs)
            token_ids = sampler.backend.draw(logits, draws)
            states.append(rows[part], ahead, token_ids)
            return token_ids

        def batch(offset: int, length: int) -> Batch:
            assert offset + length <= 1 + self._drafter.lookahead
            return states.batch(
                pad(rows, (0, 1)),
                pad(torch.full_like(rows, length), (0, 1)),
                size * length,
                first_positions=pad(positions + offset, (0, 1)),
                num_decodes=size,
                num_decode_tokens=size * length,
                chunks=(),
                max_seq_len=context,
            )

        newest = history[rows, positions].long()
        drafting = Drafting(newest, rows, positions, history, states.state, choose, batch)
        drafts = self._drafter.draft(drafting)
        # Each peer runs the whole drafter, which need not give the same bits twice.
        token_ids = drafts.token_ids.clamp(0, sampler.vocab_size - 1)
        order = draft_order(drafts.chances, rooms)
        token_ids, order = map(self._coordinator.peers.first_on_device, (token_ids, order))
        slots = torch.arange(1, 1 + self._drafter.max_drafts, device=rows.device)
        states.append(rows[:, None], positions[:, None] + slots, token_ids)

        self._drafts[:size] = token_ids
        self._order[:size] = order
        self._verified[:size].zero_()
        self._chances.write(drafts.chances)
        if drafts.notes is not None:
            self._notes.write(drafts.notes)

    def _verify(self, size: int) -> None:
        """The last of a sequence's draws meets the first draft that was not verified, which gains
        no token but tells how good the drafter is."""
        rows, verified, draws = (
            self._layout[:size, 0],
            self._verified[:size],
            self._sampler.token_ids,
        )
        slots = torch.arange(self._drafter.max_drafts, device=rows.device)
        starts = (verified + 1).cumsum(0) - (verified + 1)
        drawn = draws[(starts[:, None] + slots).clamp(max=len(draws) - 1)]
        agree = (drawn == self._drafts[:size]) & (slots <= verified[:, None])
        self._right[:size] = right = agree.cumprod(dim=1).sum(dim=1)
        self._states.lengths[rows] -= (verified - right).clamp(min=0)


def draft_order(chances: Tensor, rooms: Tensor) -> Tensor:
    """Number [S, K] drafts from the likeliest down, so that the first n are the best n to verify.

    Whatever the chances, a sequence's drafts come in order, and those past its room come last.
    """
    slots = torch.arange(chances.shape[1], device=chances.device)
    falling = chances.nan_to_num().clamp(min=0).cummin(dim=1).values
    by_slot = falling.masked_fill(slots >= rooms[:, None], -1).T.flatten()
    order = by_slot.argsort(descending=True, stable=True)
    return order.argsort().view(len(slots), -1).T
