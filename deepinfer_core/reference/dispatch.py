"""All experts in one process."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from deepinfer_core.api import Dispatch, Experts, Gemm, Layer, Mixture, MlpWeights, Rewritable


class LocalDispatch(Dispatch):
    def mixture(
        self,
        num_experts: int,
        load: Callable[[Sequence[int]], MlpWeights],
        *,
        gemm: Gemm,
        shared: Layer | None = None,
    ) -> Mixture:
        experts = gemm.experts(load(range(num_experts)))
        return self.around(num_experts, experts, gemm=gemm, shared=shared)

    def around(
        self, num_experts: int, experts: Experts, *, gemm: Gemm, shared: Layer | None = None
    ) -> Mixture:
        def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
            if not len(x):
                return x
            outputs = experts(x, expert_ids, weights)
            return self.combine(outputs, None if shared is None else shared(x))

        return Rewritable.of(run, experts)

    def combine(self, outputs: Tensor, shared: Tensor | None) -> Tensor:
        """Sum [T, k, d] over its slots, in their order, and then add `shared`."""
        total = outputs[:, 0].float()
        for slot in range(1, outputs.shape[1]):
            total = total + outputs[:, slot]
        return (total if shared is None else total + shared).to(outputs.dtype)
