"""The dispatch backend. It makes a layer's experts, and leaves the way to them to another."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from deepinfer_core.api import Dispatch, Experts, Gemm, Layer, Mixture, MlpWeights

Load = Callable[[Sequence[int]], MlpWeights]


class OffloadingDispatch(Dispatch):
    def __init__(
        self, base: Dispatch, make: Callable[[Sequence[int], Load, Gemm], Experts]
    ) -> None:
        self._base, self._make = base, make

    def held(self, num_experts: int) -> Sequence[int]:
        return self._base.held(num_experts)

    def mixture(
        self, num_experts: int, load: Load, *, gemm: Gemm, shared: Layer | None = None
    ) -> Mixture:
        experts = self._make(self.held(num_experts), load, gemm)
        return self._base.around(num_experts, experts, gemm=gemm, shared=shared)
