"""The sampler."""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_core.api import Draws, Scores
from deepinfer_core.reference import ReferenceSampler
from deepinfer_nvidia.kernels.adjust import adjust
from deepinfer_nvidia.kernels.chunks import MAX_LIKELIEST, survey
from deepinfer_nvidia.kernels.draw import draw, largest
from deepinfer_nvidia.kernels.logprobs import score
from deepinfer_nvidia.kernels.truncate import find_cuts


class TritonSampler(ReferenceSampler):
    def draw(self, logits: Tensor, draws: Draws) -> Tensor:
        logits = adjust(logits.contiguous(), draws)
        chunks = survey(logits)
        peaks, likeliest = largest(chunks, logits.shape[1])
        if not draws.needs.noise:
            return likeliest
        cuts = find_cuts(logits, chunks, peaks, draws) if draws.needs.truncation else None
        return draw(logits, peaks, cuts, draws)

    def score(self, logits: Tensor, token_ids: Tensor, top_k: int) -> Scores:
        if top_k > MAX_LIKELIEST.value:
            return super().score(logits, token_ids, top_k)
        return score(logits.contiguous(), token_ids, top_k)[0]

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        """The reference's `score` calls this, so that long lists get the bits of short ones."""
        any_tokens = logits.new_zeros(len(logits), dtype=torch.int64)
        return score(logits.contiguous(), any_tokens, 0)[1]
