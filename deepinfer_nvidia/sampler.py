"""The sampler."""

from __future__ import annotations

from torch import Tensor

from deepinfer_core.api import Draws
from deepinfer_core.reference import ReferenceSampler
from deepinfer_nvidia.kernels.adjust import adjust
from deepinfer_nvidia.kernels.draw import draw, largest, log_sum_exp
from deepinfer_nvidia.kernels.truncate import find_cuts


class TritonSampler(ReferenceSampler):
    def draw(self, logits: Tensor, draws: Draws) -> Tensor:
        logits = adjust(logits.contiguous(), draws)
        peaks, likeliest = largest(logits)
        if not draws.needs.noise:
            return likeliest
        cuts = find_cuts(logits, peaks, draws) if draws.needs.truncation else None
        return draw(logits, peaks, cuts, draws)

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return log_sum_exp(logits.contiguous())
