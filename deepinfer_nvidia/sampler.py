"""The sampler."""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_core.api import Draws, Scores
from deepinfer_core.reference import ReferenceSampler
from deepinfer_nvidia.kernels.adjust import adjust
from deepinfer_nvidia.kernels.chunks import MAX_LIKELIEST, Chunks, survey
from deepinfer_nvidia.kernels.draw import draw, largest
from deepinfer_nvidia.kernels.logprobs import score
from deepinfer_nvidia.kernels.truncate import find_cuts


class TritonSampler(ReferenceSampler):
    def draw(self, logits: Tensor, draws: Draws) -> Tensor:
        logits = adjust(logits.contiguous(), draws)
        return _draw(logits, survey(logits), draws)

    def score(self, logits: Tensor, token_ids: Tensor, top_k: int) -> Scores:
        if top_k > MAX_LIKELIEST.value:
            return super().score(logits, token_ids, top_k)
        logits = logits.contiguous()
        return score(logits, survey(logits), token_ids, top_k)[0]

    def draw_and_score(self, logits: Tensor, draws: Draws, top_k: int) -> tuple[Tensor, Scores]:
        if top_k > MAX_LIKELIEST.value:
            return super().draw_and_score(logits, draws, top_k)
        chunks = survey(logits := logits.contiguous())
        adjusted = adjust(logits, draws)
        token_ids = _draw(adjusted, chunks if adjusted is logits else survey(adjusted), draws)
        return token_ids, score(logits, chunks, token_ids, top_k)[0]

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        """The reference's `score` calls this, so that long lists get the bits of short ones."""
        logits, any_tokens = logits.contiguous(), logits.new_zeros(len(logits), dtype=torch.int64)
        return score(logits, survey(logits), any_tokens, 0)[1]


def _draw(logits: Tensor, chunks: Chunks, draws: Draws) -> Tensor:
    peaks, likeliest = largest(chunks, logits.shape[1])
    if not draws.needs.noise:
        return likeliest
    cuts = find_cuts(logits, chunks, peaks, draws) if draws.needs.truncation else None
    return draw(logits, peaks, cuts, draws)
