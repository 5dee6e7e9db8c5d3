"""From the scheduler's output to the model's batch.

The host says only which rows run, and how many tokens of each. The tokens themselves, their
positions and their pages are looked up on the device, which may be a step behind.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepinfer_core.api import Batch, PromptChunk
from deepinfer_core.engine.device.states import SequenceStates
from deepinfer_core.engine.sequence import SchedulerOutput


class BatchShape(NamedTuple):
    """All that the host knows of a batch. A graph serves every step of one padded shape."""

    sequences: int
    tokens: int
    decodes: int
    decode_tokens: int
    context: int
    outputs: int | None = None
    """How many tokens' final hidden states are wanted. None: all."""
    chunks: tuple[PromptChunk, ...] = ()
    unlisted_prompts: bool = False
    reports_routing: bool = False

    @classmethod
    def exact(cls, scheduled: SchedulerOutput, drafts: int) -> BatchShape:
        if not scheduled.runs_model:  # This rank only takes part in the others' pass.
            return cls.padded(1, 1, 1)
        decodes, prefills = len(scheduled.decodes), scheduled.prefills
        chunks = tuple(prefill.chunk for prefill in prefills)
        tokens = decodes + drafts + sum(chunk.length for chunk in chunks)
        outputs = decodes + drafts + sum(prefill.num_outputs for prefill in prefills)
        return cls(
            sequences=decodes + len(chunks),
            tokens=tokens,
            decodes=decodes,
            decode_tokens=decodes + drafts,
            context=scheduled.longest,
            outputs=outputs if outputs < tokens else None,
            chunks=chunks,
        )

    @classmethod
    def padded(cls, sequences: int, tokens: int, context: int) -> BatchShape:
        """Every sequence counts as decoding."""
        return cls(sequences, tokens, sequences, tokens, context)


class BatchInputs:
    """Three lists at a fixed address, where graphs find them: rows, counts and outputs."""

    def __init__(self, states: SequenceStates, max_sequences: int, max_outputs: int) -> None:
        self._states = states
        self._buffer = torch.zeros(
            2 * (max_sequences + 1) + max_outputs, dtype=torch.int64, device=states.lengths.device
        )

    def write(self, scheduled: SchedulerOutput, drafts: int, shape: BatchShape) -> None:
        """Give each decode one token. The speculator then adds the `drafts` to `counts`."""
        size, decodes = shape.sequences + 1, len(scheduled.decodes)
        numbers = np.zeros(2 * size + (shape.outputs or 0), np.int64)
        rows, counts, outputs = numbers[:size], numbers[size : 2 * size], numbers[2 * size :]
        rows[:decodes] = [sequence.row for sequence in scheduled.decodes]
        counts[:decodes] = 1
        for index, prefill in enumerate(scheduled.prefills, decodes):
            rows[index], counts[index] = prefill.sequence.row, prefill.chunk.length
        if shape.outputs:
            end = decodes + drafts
            wanted = list(range(end))
            for prefill in scheduled.prefills:
                end += prefill.chunk.length
                wanted += range(end - prefill.num_outputs, end)
            outputs[: len(wanted)] = wanted
        self._buffer[: len(numbers)] = self._states.upload(numbers)

    def counts(self, shape: BatchShape) -> Tensor:
        return self._buffer[shape.sequences + 1 : 2 * (shape.sequences + 1)]

    def batch(self, shape: BatchShape) -> Batch:
        size = shape.sequences + 1
        return self._states.batch(
            self._buffer[:size],
            self.counts(shape),
            shape.tokens,
            num_decodes=shape.decodes,
            num_decode_tokens=shape.decode_tokens,
            chunks=shape.chunks,
            max_seq_len=shape.context,
            unlisted_prompts=shape.unlisted_prompts,
            reports_routing=shape.reports_routing,
            outputs=None if shape.outputs is None else self._buffer[2 * size :][: shape.outputs],
        )


def drawing_outputs(scheduled: SchedulerOutput, decode_tokens: int) -> list[int]:
    """Return which of a batch's outputs a token is drawn after."""
    picked, end = list(range(decode_tokens)), decode_tokens
    for prefill in scheduled.prefills:
        end += prefill.num_outputs
        picked += [end - 1] * prefill.draws
    return picked


def spare_shared_pages(batch: Batch, scheduled: SchedulerOutput) -> None:
    """Send the paged writes of replayed tokens to page 0."""
    offset = batch.num_decode_tokens
    for prefill in scheduled.prefills:
        chunk = prefill.chunk
        if (replayed := min(prefill.sequence.replayed.stop - chunk.start, chunk.length)) > 0:
            batch.slots[offset : offset + replayed].zero_()
        offset += chunk.length
