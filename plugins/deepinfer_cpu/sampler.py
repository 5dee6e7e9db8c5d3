"""Draws tokens in C. Penalties, bias and masks are the reference's."""

from __future__ import annotations

from ctypes import c_void_p

import torch
from torch import Tensor

from deepinfer_core.api import Draws, Target
from deepinfer_core.reference import ReferenceSampler
from deepinfer_cpu import library
from deepinfer_cpu.library import address


class AvxSampler(ReferenceSampler):
    def __init__(self, target: Target, lanes: int) -> None:
        self._draw = library.load(lanes).draw

    def draw_adjusted(self, logits: Tensor, draws: Draws) -> Tensor:
        logits, table, needs = logits.contiguous(), draws.table, draws.needs
        rows, positions = draws.rows.contiguous(), draws.positions.contiguous()
        if not len(logits) == len(rows) == len(positions):
            raise ValueError(f"{len(logits)} rows of logits do not fit {len(rows)} draws")
        columns = (c_void_p * 5)(
            *(address(each, torch.int64) for each in (table.stream, table.top_k)),
            *(address(each) for each in (table.temperature, table.top_p, table.min_p)),
        )
        tokens = torch.empty_like(rows)
        inputs = address(logits), *logits.shape, columns
        places = address(rows, torch.int64), address(positions, torch.int64)
        if self._draw(tokens.data_ptr(), *inputs, *places, needs.noise, needs.truncation):
            raise MemoryError
        return tokens
