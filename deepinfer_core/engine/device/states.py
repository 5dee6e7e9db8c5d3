"""What the device knows of each running sequence. The host sends only changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepinfer_core.api import Batch, Platform
from deepinfer_core.engine.capacity import Capacity
from deepinfer_core.engine.device.upload import upload
from deepinfer_core.engine.sequence import SchedulerOutput, Sequence

# Admitted sequences are written this many tokens at a time, which bounds the scratch memory.
PIECE_TOKENS = 1 << 22


class SequenceStates:
    """A row for each sequence. Its tokens and length advance here, without the host's help."""

    def __init__(self, platform: Platform, capacity: Capacity, state: Mapping[str, Tensor]) -> None:
        zeros = partial(torch.zeros, device=platform.device)
        rows, pages = capacity.num_rows, capacity.pages_for(capacity.max_length)
        # A scored prompt may fill the context, and a token is still drawn after it.
        self.history = zeros(rows, capacity.max_length + 1, dtype=torch.int32)
        self.lengths = zeros(rows, dtype=torch.int64)
        """How many of a row's tokens the model has run."""
        self._groups = capacity.windows.groups if capacity.windows else ()
        self._page_tables = zeros(1 + len(self._groups), rows, pages, dtype=torch.int32)
        self.page_table = self._page_tables[0]
        self.state, self.capacity = state, capacity
        self._platform, self.upload = platform, partial(upload, platform)

    def update(self, scheduled: SchedulerOutput) -> None:
        if scheduled.admitted:
            self._admit(scheduled.admitted)
        if scheduled.new_pages:
            triples = np.fromiter(chain.from_iterable(scheduled.new_pages), np.int32)
            rows, indices, pages = self.upload(triples.reshape(-1, 3).T, np.int32)
            self._page_tables.flatten(0, 1)[rows, indices] = pages

    def batch(
        self,
        rows: Tensor,
        counts: Tensor,
        num_tokens: int,
        first_positions: Tensor | None = None,
        **known: Any,
    ) -> Batch:
        """Build the batch in which each row runs `counts` tokens: by default, its next.

        The tensors end with one more entry, a zero: the row that padding tokens fall into.
        `known` are the fields of `Batch` that the host knows.
        """
        if first_positions is None:
            first_positions = self.lengths[rows]
        pages = self._page_tables, self.capacity.page_size
        starts, token_rows, positions, slots, token_ids = self._platform.place_tokens(
            rows, counts, first_positions, num_tokens, *pages, self.history
        )
        window_pages: dict[Tensor, tuple[Tensor, Tensor]] = {}
        for table, names in enumerate(self._groups, 1):
            own = self._page_tables[table], slots[table]
            window_pages |= {self.state[name]: own for name in names}
        return Batch(
            token_ids=unmarked(token_ids) if known.get("chunks") else token_ids,
            positions=positions,
            token_rows=token_rows,
            slots=slots[0],
            rows=rows[:-1],
            query_starts=starts,
            seq_lens=(first_positions + counts)[:-1],
            page_table=self.page_table,
            history=self.history,
            state=self.state,
            window_pages=window_pages,
            **known,
        )

    def advance(self, batch: Batch) -> None:
        self.lengths[batch.rows] = batch.seq_lens

    def append(self, rows: Tensor, positions: Tensor, token_ids: Tensor) -> None:
        self.history[rows, positions] = token_ids.int()

    def _admit(self, admitted: list[tuple[Sequence, int]]) -> None:
        rows, starts = self.upload(np.transpose([(each.row, start) for each, start in admitted]))
        self.lengths[rows] = starts
        # Sequences of about one length go up together, so that padding at most doubles them.
        by_length = defaultdict(list)
        for sequence, _ in admitted:
            by_length[len(sequence.tokens).bit_length()].append(sequence)
        for bits, sequences in by_length.items():
            piece = max(1, PIECE_TOKENS >> bits)
            for first in range(0, len(sequences), piece):
                self._write_tokens(sequences[first : first + piece])

    def _write_tokens(self, sequences: list[Sequence]) -> None:
        """The outputs of one request are neighbours, and their prompt is sent only once."""
        distinct, sources = sequences[:1], []
        for sequence in sequences:
            if sequence.media is not distinct[-1].media or sequence.tokens != distinct[-1].tokens:
                distinct.append(sequence)
            sources.append(len(distinct) - 1)

        longest = max(len(sequence.tokens) for sequence in distinct)
        tokens = np.zeros((len(distinct), longest), np.int32)
        for line, sequence in zip(tokens, distinct, strict=True):
            line[: len(sequence.tokens)] = sequence.tokens
            for media in sequence.media:
                line[media.start : media.start + media.length] ^= -1
        rows, lines = self.upload([[sequence.row for sequence in sequences], sources])
        self.history[rows, :longest] = self.upload(tokens, np.int32)[lines]


def unmarked(token_ids: Tensor) -> Tensor:
    """Return the ids of tokens from the history, where those of media are `~id`."""
    return token_ids.maximum(~token_ids)
