"""What the device knows of each running sequence. The host sends only changes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from deepinfer_core.api import Batch, Platform, SamplingTable, StateSpec
from deepinfer_core.api.params import MAX_BIASED_TOKENS, MAX_STOP_TOKENS
from deepinfer_core.engine.kv_transfer.entries import StateItems
from deepinfer_core.engine.scheduler import Capacity
from deepinfer_core.engine.sequence import SchedulerOutput, Sequence

MAX_END_TOKENS = 128
BIAS_ENTRIES = MAX_BIASED_TOKENS + MAX_STOP_TOKENS + MAX_END_TOKENS
# A smaller temperature is greedy in all but name, and is near the end of float32's range.
MIN_TEMPERATURE = 1e-30


class DeviceRows:
    """A sequence's tokens and length advance here, without the host's help."""

    def __init__(
        self,
        platform: Platform,
        capacity: Capacity,
        specs: Mapping[str, StateSpec],
        vocab_size: int,
    ) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=platform.device)

        self._platform = platform
        self._page_size = capacity.page_size
        self.vocab_size = vocab_size
        rows, pages = capacity.num_rows, capacity.pages_for(capacity.max_length)
        self.history = zeros(rows, capacity.max_length, dtype=torch.int32)
        self.page_table = zeros(rows, pages, dtype=torch.int32)

        # Scalars are stacked by type, so that admitting any number of sequences takes two copies.
        self._integers = zeros(5, rows)
        self._floats = zeros(6, rows, dtype=torch.float32)
        self.lengths, stream, prompt_length, top_k, bias_count = self._integers
        temperature, top_p, min_p, presence, frequency, repetition = self._floats
        self.table = SamplingTable(
            stream=stream,
            prompt_length=prompt_length,
            top_k=top_k.fill_(vocab_size),
            temperature=temperature,
            top_p=top_p.fill_(1),
            min_p=min_p,
            presence_penalty=presence,
            frequency_penalty=frequency,
            repetition_penalty=repetition.fill_(1),
            bias_count=bias_count,
            bias_ids=zeros(rows, BIAS_ENTRIES),
            bias_values=zeros(rows, BIAS_ENTRIES, dtype=torch.float32),
            banned_until=zeros(rows, BIAS_ENTRIES),
        )

        items = {True: 1 + capacity.num_pages, False: rows + capacity.num_snapshots}
        self.state = {
            name: zeros(items[spec.paged], *spec.shape, dtype=spec.dtype)
            for name, spec in specs.items()
        }
        self.paged, self.per_sequence = (
            StateItems(platform, [self.state[name] for name in specs if specs[name].paged == paged])
            for paged in (True, False)
        )

    def upload(self, values: ArrayLike, dtype: type[np.generic] = np.int64) -> Tensor:
        return self._platform.upload(torch.from_numpy(np.ascontiguousarray(values, dtype)))

    def update(self, plan: SchedulerOutput) -> None:
        for copies in (plan.saves, plan.restores):
            if copies:
                sources, targets = self.upload(np.transpose(copies))
                for tensor in self.per_sequence.tensors:
                    tensor[targets] = tensor[sources]
        if plan.admitted:
            self.per_sequence.write(plan.arrived_rows)
            self.paged.write(plan.arrived_pages)
            self._admit(plan.admitted)
        if plan.new_pages:
            rows, indices, pages = self.upload(np.transpose(plan.new_pages), np.int32)
            self.page_table[rows, indices] = pages

    def gather(
        self,
        rows: Tensor,
        counts: Tensor,
        num_tokens: int,
        first_positions: Tensor | None = None,
        **known: Any,
    ) -> Batch:
        """Build the batch in which each row runs `counts` tokens: by default, its next.

        The tensors end with one more entry, a zero: the row that padding tokens fall into.
        """
        starts = counts.cumsum(0) - counts
        if first_positions is None:
            first_positions = self.lengths[rows]
        tokens = torch.arange(num_tokens, device=rows.device)
        owners = torch.searchsorted(starts[1:], tokens, right=True)
        token_rows = rows[owners]
        positions = ((first_positions - starts)[owners] + tokens) * (token_rows > 0)
        pages = self.page_table[token_rows, positions // self._page_size]
        token_ids = self.history[token_rows, positions].long()
        return Batch(
            token_ids=token_ids.maximum(~token_ids) if known.get("chunks") else token_ids,
            positions=positions,
            token_rows=token_rows,
            slots=(positions % self._page_size).add_(pages, alpha=self._page_size),
            rows=rows[:-1],
            query_starts=starts,
            seq_lens=(first_positions + counts)[:-1],
            page_table=self.page_table,
            history=self.history,
            state=self.state,
            **known,
        )

    def advance(self, batch: Batch) -> None:
        self.lengths[batch.rows] = batch.seq_lens

    def append(self, rows: Tensor, positions: Tensor, token_ids: Tensor) -> None:
        self.history[rows, positions] = token_ids.int()

    def _admit(self, admitted: list[tuple[Sequence, int]]) -> None:
        integers, floats, histories = [], [], []
        for sequence, start in admitted:
            params = sequence.sampling.params
            top_k = params.top_k if 0 < params.top_k < self.vocab_size else self.vocab_size
            stream, bias_count = sequence.sampling.stream, self._write_bias(sequence)
            integers.append((start, stream, sequence.prompt_length, top_k, bias_count))
            temperature = params.temperature if params.temperature >= MIN_TEMPERATURE else 0
            penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty
            floats.append((temperature, params.top_p, params.min_p, *penalties))

            tokens = np.array(sequence.tokens, np.int64)
            for media in sequence.media:
                tokens[media.start : media.start + media.length] ^= -1
            first = sequence.row * self.history.shape[1]
            histories.append(np.stack([np.arange(first, first + len(tokens)), tokens]))

        rows = self.upload([sequence.row for sequence, _ in admitted])
        self._integers[:, rows] = self.upload(integers).T
        self._floats[:, rows] = self.upload(floats, np.float32).T
        places, token_ids = self.upload(np.concatenate(histories, axis=1))
        self.history.view(-1)[places] = token_ids.int()

    def _write_bias(self, sequence: Sequence) -> int:
        """Fill a row's bias entries, and return how many there are."""
        if not sequence.sampling.needs.bias:
            return 0
        params, table, row = sequence.sampling.params, self.table, sequence.row
        banned = sequence.sampling.end_tokens if params.min_tokens else frozenset()
        until = min(sequence.prompt_length + params.min_tokens, sequence.max_length)
        ids = list(banned.union(params.logit_bias))
        values = [params.logit_bias.get(token, 0) for token in ids]
        table.bias_ids[row, : len(ids)] = self.upload(ids)
        table.bias_values[row, : len(ids)] = self.upload(values, np.float32)
        table.banned_until[row, : len(ids)] = self.upload([until * (t in banned) for t in ids])
        return len(ids)
