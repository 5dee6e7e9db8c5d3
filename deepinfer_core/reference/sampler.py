"""Penalties, masks, truncation and the Gumbel-max draw."""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_core.api import Draws, Sampler, Scores
from deepinfer_core.reference.invariant import top_indices
from deepinfer_core.reference.noise import gumbel

# Ranking takes about eight times the memory of the logits, so it goes a few rows at a time.
RANKED_ROWS = 128


class ReferenceSampler(Sampler):
    def draw(self, logits: Tensor, draws: Draws) -> Tensor:
        return self.draw_adjusted(_adjust(logits, draws), draws)

    def draw_adjusted(self, logits: Tensor, draws: Draws) -> Tensor:
        """Draw from logits that already have their penalties, bias and masks."""
        if not draws.needs.noise:
            return logits.argmax(dim=-1)

        temperature = draws.table.temperature[draws.rows, None]
        greedy = temperature == 0
        # The largest becomes 0 before the division, so a tiny temperature cannot overflow.
        scaled = (logits - logits.amax(dim=-1, keepdim=True)) / temperature.masked_fill(greedy, 1)
        if draws.needs.truncation:
            scaled = _truncate(scaled, draws)
        noise = gumbel(draws.table.stream[draws.rows], draws.positions, logits.shape[1])
        return torch.where(greedy, logits, scaled + noise).argmax(dim=-1)

    def score(self, logits: Tensor, token_ids: Tensor, top_k: int) -> Scores:
        normalizer = self.log_sum_exp(logits)[:, None]
        top_ids = token_ids[:, None][:, :0]
        if top_k:
            top_ids = torch.cat([top_indices(part, top_k) for part in logits.split(RANKED_ROWS)])
        chosen = logits.gather(1, token_ids[:, None]) - normalizer
        return Scores(chosen[:, 0], top_ids, logits.gather(1, top_ids) - normalizer)

    def process(self, logits: Tensor, draws: Draws, token_ids: Tensor) -> Tensor:
        logits = _adjust(logits, draws)
        if not draws.needs.noise:
            return logits
        temperature = draws.table.temperature[draws.rows, None]
        greedy = temperature == 0
        temperature = temperature.masked_fill(greedy, 1)
        scaled = (logits / temperature).clamp(max=torch.finfo(logits.dtype).max)
        if not draws.needs.truncation:
            return scaled
        shifted = (logits - logits.amax(dim=-1, keepdim=True)) / temperature
        kept = _truncate(shifted, draws) > -torch.inf
        # At the very edge of the cut, a subclass's draw may have rounded the other way.
        kept.scatter_(1, token_ids[:, None], True)
        return scaled.masked_fill(~(kept | greedy), -torch.inf)

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        peak = logits.amax(dim=-1)
        return peak + torch.log(torch.exp(logits - peak[:, None]).sum(dim=-1))


def _adjust(logits: Tensor, draws: Draws) -> Tensor:
    if draws.needs.penalties:
        logits = _penalize(logits, draws)
    if draws.needs.bias:
        logits = _bias(logits, draws)
    return logits if draws.masks is None else _mask(logits, draws.masks)


def _penalize(logits: Tensor, draws: Draws) -> Tensor:
    table, rows = draws.table, draws.rows
    history = draws.history[rows].long()
    columns = torch.arange(history.shape[1], device=logits.device)
    before = (columns < draws.positions[:, None]) & (history >= 0)
    generated = before & (columns >= table.prompt_length[rows, None])

    def count(which: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_add_(1, history.clamp(min=0), which.float())

    factor = table.repetition_penalty[rows, None]
    repeated = torch.where(logits > 0, logits / factor, logits * factor)
    logits = torch.where(count(before) > 0, repeated, logits)
    counts = count(generated)
    logits = logits - table.frequency_penalty[rows, None] * counts
    return logits - table.presence_penalty[rows, None] * (counts > 0)


def _bias(logits: Tensor, draws: Draws) -> Tensor:
    table, rows = draws.table, draws.rows
    entries = torch.arange(table.bias_ids.shape[1], device=logits.device)
    banned = draws.positions[:, None] < table.banned_until[rows]
    values = table.bias_values[rows].masked_fill(banned, -torch.inf)
    values = values.masked_fill(entries >= table.bias_count[rows, None], 0)
    return logits.scatter_add(1, table.bias_ids[rows], values)


def _mask(logits: Tensor, masks: Tensor) -> Tensor:
    bits = masks[:, :, None] >> torch.arange(32, dtype=torch.int32, device=logits.device)
    return logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] & 1 == 0, -torch.inf)


def _truncate(scaled: Tensor, draws: Draws) -> Tensor:
    table, rows = draws.table, draws.rows
    falling, order = scaled.sort(dim=-1, descending=True, stable=True)
    ranks = torch.arange(scaled.shape[1], device=scaled.device)
    kept = ranks < table.top_k[rows, None]
    masses = torch.exp(falling) * kept
    running = masses.double().cumsum(dim=-1)
    top_p = table.top_p[rows, None]
    kept &= (running - masses < top_p * running[:, -1:]) | (top_p == 1)
    kept &= masses >= table.min_p[rows, None]
    kept[:, 0] = True
    return scaled.masked_fill(~torch.empty_like(kept).scatter_(1, order, kept), -torch.inf)
