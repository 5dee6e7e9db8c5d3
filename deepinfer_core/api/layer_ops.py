"""The small operations between the products, as units that a backend can fuse."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class LayerOps(ABC):
    """Each computes in float32 and rounds its result once."""

    @abstractmethod
    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        """Normalise each row of [T, d]."""

    @abstractmethod
    def add_rms_norm(
        self, x: Tensor, residual: Tensor, gain: Tensor, eps: float, *, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Return the norm of `residual + scale * x`, and that sum. Both inputs may be reused."""

    @abstractmethod
    def route(self, logits: Tensor, top_k: int, *, renormalize: bool) -> tuple[Tensor, Tensor]:
        """Return each token's best experts, int32, and their softmax probabilities, float32.

        Experts come in falling order, and ties go to the lowest index.
        """
