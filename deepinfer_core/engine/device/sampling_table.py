"""Writes each admitted sequence's sampling parameters into its row on the device."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch

from deepinfer_core.api import Platform, SamplingTable
from deepinfer_core.api.params import MAX_BIASED_TOKENS, MAX_STOP_TOKENS
from deepinfer_core.engine.device.upload import upload
from deepinfer_core.engine.sequence import Sequence

MAX_END_TOKENS = 128
BIAS_ENTRIES = MAX_BIASED_TOKENS + MAX_STOP_TOKENS + MAX_END_TOKENS
ROW_BYTES = BIAS_ENTRIES * (8 + 4 + 8)
# A smaller temperature is greedy in all but name, and is near the end of float32's range.
MIN_TEMPERATURE = 1e-30


class SamplingTableWriter:
    def __init__(self, platform: Platform, rows: int, vocab_size: int) -> None:
        zeros = partial(torch.zeros, dtype=torch.int64, device=platform.device)
        self._upload, self._vocab_size = partial(upload, platform), vocab_size
        # Scalars are stacked by type, so that admitting any number of sequences takes two copies.
        self._integers, self._floats = zeros(4, rows), zeros(6, rows, dtype=torch.float32)
        stream, prompt_length, top_k, bias_count = self._integers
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

    def admit(self, sequences: list[Sequence]) -> None:
        integers, floats, biases = [], [], []
        for sequence in sequences:
            params, entries = sequence.sampling.params, _bias_entries(sequence)
            top_k = params.top_k if 0 < params.top_k < self._vocab_size else self._vocab_size
            integers.append((sequence.sampling.stream, sequence.prompt_length, top_k, len(entries)))
            temperature = params.temperature if params.temperature >= MIN_TEMPERATURE else 0
            penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty
            floats.append((temperature, params.top_p, params.min_p, *penalties))
            biases += [(sequence.row, index, *entry) for index, entry in enumerate(entries)]

        rows = self._upload([sequence.row for sequence in sequences])
        self._integers[:, rows] = self._upload(integers).T
        self._floats[:, rows] = self._upload(floats, np.float32).T
        if biases:
            *columns, values = zip(*biases, strict=True)
            rows, indices, token_ids, banned_until = self._upload(columns)
            self.table.bias_ids[rows, indices] = token_ids
            self.table.banned_until[rows, indices] = banned_until
            self.table.bias_values[rows, indices] = self._upload(values, np.float32)


def _bias_entries(sequence: Sequence) -> list[tuple[int, int, float]]:
    """Return each token that is biased or banned: its id, the end of its ban, and its bias."""
    if not sequence.sampling.needs.bias:
        return []
    params = sequence.sampling.params
    banned = sequence.sampling.end_tokens if params.min_tokens else frozenset()
    until = min(sequence.prompt_length + params.min_tokens, sequence.max_length)
    return [
        (token_id, until * (token_id in banned), params.logit_bias.get(token_id, 0))
        for token_id in banned.union(params.logit_bias)
    ]
