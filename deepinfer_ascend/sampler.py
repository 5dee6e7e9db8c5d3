"""The sampler.

The draw is the reference's, in PyTorch's operators, so that a seed means the same noise on every
chip. torch-npu's fused samplers cannot draw its tokens: they stop at a `top_k` of 1,024, and do not
break ties by the lowest id.
"""

from __future__ import annotations

from torch import Tensor

from deepinfer_core.api import Scores
from deepinfer_core.reference import ReferenceSampler


class NpuSampler(ReferenceSampler):
    def score(self, logits: Tensor, token_ids: Tensor, top_k: int) -> Scores:
        scores = super().score(logits, token_ids, 0)
        if not top_k:
            return scores
        # The reference ranks by 64-bit keys. A float sort keeps the same order.
        falling, ids = logits.sort(descending=True, stable=True)
        top = falling[:, :top_k] - self.log_sum_exp(logits)[:, None]
        return Scores(scores.chosen, ids[:, :top_k], top)
