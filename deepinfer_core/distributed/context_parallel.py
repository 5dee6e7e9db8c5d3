"""Runs most of a long prompt chunk on all ranks of a context group, in a pass of its own.

Only the group's first rank has requests. The others keep nothing from one chunk to the next, so
they need not follow its scheduler: it sends them the sequence's state each time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import astuple, fields, replace

import torch
from torch import Tensor

from deepinfer_core.api import Batch, Model, PromptChunk
from deepinfer_core.distributed.context_attention import Split, SplitAttention
from deepinfer_core.distributed.groups import DeviceGroup, HostGroup
from deepinfer_core.engine.device.states import SequenceStates
from deepinfer_core.engine.sequence import Prefill, SchedulerOutput

# A chunk under this share of a step's tokens is not worth a pass of its own.
MIN_SHARE = 0.25
NO_CHUNK = PromptChunk(*[0] * len(fields(PromptChunk)))


class PromptSplitter:
    def __init__(self, attention: SplitAttention, group: DeviceGroup, host: HostGroup) -> None:
        self._attention, self._group, self._host = attention, group, host
        self.tokens = 0

    def run(
        self,
        scheduled: SchedulerOutput,
        model: Model,
        states: SequenceStates,
        budget: int,
        idle: Callable[[], object],
    ) -> SchedulerOutput:
        """Return what is left of the step. `idle` serves other groups' passes."""
        index, part = self._choose(scheduled, model, budget)
        parts = [PromptChunk(*numbers) for numbers in self._host.gather(astuple(part))]
        part = parts[self._host.rank - self._group.rank]
        if not part.length:
            if any(other.length for other in parts):
                idle()
            return scheduled
        if self._group.rank:
            pages = range(1, 1 + -(-(part.start + part.length) // model.page_size))
            states.page_table[1, : len(pages)] = states.upload(pages)
            self._run_part(part, 1, pages, model, states)
            return scheduled

        prefills = list(scheduled.prefills)
        sequence, chunk, *_ = prefills[index]
        self._run_part(part, sequence.row, sequence.pages, model, states)
        rest = replace(chunk, start=chunk.start + part.length, length=chunk.length - part.length)
        states.lengths[sequence.row].fill_(rest.start)
        prefills[index] = prefills[index]._replace(chunk=rest)
        self.tokens += part.length
        return replace(scheduled, prefills=prefills)

    def _choose(
        self, scheduled: SchedulerOutput, model: Model, budget: int
    ) -> tuple[int, PromptChunk]:
        best, size = (0, NO_CHUNK), model.page_size
        unwritten: set[int] = set()
        for index, prefill in enumerate(scheduled.prefills):
            pages, start = prefill.sequence.pages, prefill.chunk.start
            # A later chunk's prefix hit may be pages that an earlier one is yet to write.
            if unwritten.isdisjoint(pages[: -(-start // size)]):
                length = _splittable(prefill, model)
                length -= length % (2 * self._group.size)
                if length > best[1].length and length >= MIN_SHARE * budget:
                    best = index, replace(prefill.chunk, length=length)
            unwritten.update(pages[start // size : -(-(start + prefill.chunk.length) // size)])
        return best

    def _run_part(
        self,
        part: PromptChunk,
        row: int,
        pages: Sequence[int],
        model: Model,
        states: SequenceStates,
    ) -> None:
        positions = range(part.start, part.start + part.length)

        def share(tensor: Tensor, where: Tensor | slice) -> None:
            theirs = self._group.broadcast(tensor[where])
            if self._group.rank:
                tensor[where] = theirs

        def batch(runs: Sequence[range]) -> Batch:
            layout = [[row, len(run), run.start] for run in runs] + [[0, 0, 0]]
            owners, counts, firsts = states.upload(list(zip(*layout, strict=True)))
            return states.batch(
                owners,
                counts,
                sum(map(len, runs)),
                firsts,
                num_decodes=0,
                num_decode_tokens=0,
                chunks=tuple(replace(part, start=run.start, length=len(run)) for run in runs),
                max_seq_len=positions.stop,
                outputs=torch.empty_like(owners[:0]),
            )

        share(states.history[row], slice(positions.stop))
        if part.start:
            written = states.upload(pages[: -(-part.start // model.page_size)])
            for name, spec in model.state.items():
                share(states.state[name], written if spec.paged else slice(row, row + 1))
        self._attention.split = split = Split(self._group, positions, batch)
        try:
            model.forward(split.local)
        finally:
            self._attention.split = None


def _splittable(prefill: Prefill, model: Model) -> int:
    """The pass has no outputs and no media. It leaves a token, so that the step has its chunk."""
    sequence, chunk, _, scores = prefill
    if scores or chunk.start < sequence.replayed.stop:
        return 0
    ahead = [m.start - chunk.start for m in sequence.media if m.start + m.length > chunk.start]
    return min(model.splittable(chunk), chunk.length - 1, *ahead)
