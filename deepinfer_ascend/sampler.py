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
        logprobs = logits.log_softmax(dim=-1)
        top_ids = token_ids[:, None][:, :0]
        if top_k:
            top_ids = logits.sort(descending=True, stable=True).indices[:, :top_k]
        chosen = logprobs.gather(1, token_ids[:, None])[:, 0]
        return Scores(chosen, top_ids, logprobs.gather(1, top_ids) if top_k else logprobs[:, :0])
