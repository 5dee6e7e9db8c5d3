"""The small operations between the products, as units that a backend can fuse."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from deepinfer_core.api.errors import lacks
from deepinfer_core.api.gemm import Layer
from deepinfer_core.api.v41.residual import Engram, EngramSpec, HyperConnection, HyperConnectionSpec

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class GroupedRouting:
    """DeepSeek-V3's router. An expert's score is the sigmoid of its logit, and experts are ranked
    by score plus bias. They lie in `groups` equal runs, which are ranked by the sum of their two
    best, and only the first `top_groups` of those are picked from."""

    groups: int = 1
    top_groups: int = 1
    renormalize: bool = True
    """A token's weights, which are scores with no bias, are divided by their sum plus 1e-20."""
    scale: float = 1.0
    """Then they are multiplied by this."""


class LayerOps(ABC):
    """Each computes in float32 and rounds its result once."""

    @abstractmethod
    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        """Normalise each row of [T, d], which may be a slice of wider rows."""

    def rms_norm_for_fp8(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        """`rms_norm` before a product with fp8 weights, for which it may also round the result."""
        return self.rms_norm(x, gain, eps)

    @abstractmethod
    def add_rms_norm(
        self, x: Tensor, residual: Tensor, gain: Tensor, eps: float, *, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Return the norm of `residual + scale * x`, and that sum. Both inputs may be reused."""

    def sandwich_norm(
        self, x: Tensor, x_gain: Tensor, residual: Tensor, gain: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Like `add_rms_norm`, for an `x` that goes through `rms_norm` first."""
        return self.add_rms_norm(self.rms_norm(x, x_gain, eps), residual, gain, eps)

    @abstractmethod
    def route(self, logits: Tensor, top_k: int, *, renormalize: bool) -> tuple[Tensor, Tensor]:
        """Return each token's best experts, int32, and their softmax probabilities, float32.

        Experts come in falling order, and ties go to the lowest index.
        """

    def route_tokens(
        self, x: Tensor, router: Layer, top_k: int, *, renormalize: bool
    ) -> tuple[Tensor, Tensor]:
        """`route` by the float32 `router(x)`. A backend that made `router` may fuse the two."""
        return self.route(router(x), top_k, renormalize=renormalize)

    def route_grouped(
        self, logits: Tensor, top_k: int, bias: Tensor, rule: GroupedRouting
    ) -> tuple[Tensor, Tensor]:
        """Like `route`, with a float32 [experts] `bias`. Needed for `grouped_routing`."""
        raise lacks(self, "grouped router")

    def sigmoid_gate(self, x: Tensor, logits: Tensor) -> Tensor:
        """Return [T, d] `x` times the sigmoid of [T, d] or [T, 1]. Both may be slices of rows."""
        # On the CPU, the bits of PyTorch's own sigmoid depend on where in a tensor an element lies.
        return (x / (1 + (-logits.float()).exp())).to(x.dtype)

    def route_biased(
        self, logits: Tensor, top_k: int, biases: Tensor, is_media: Tensor | None, *, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Like `route`, by the scores `sqrt(softplus(logits))`. Needed for `biased_routing`.

        `logits` is [T, experts] and `biases` [2, experts], both float32. Experts are ranked by
        score plus bias: the second bias where the bool [T] `is_media` is set, else the first. An
        expert's weight is `scale * score / (sum of the chosen scores + 1e-20)`, with no bias. Ids
        are in range even for a row of NaN.
        """
        raise lacks(self, "biased router")

    def route_tokens_biased(
        self,
        x: Tensor,
        router: Layer,
        top_k: int,
        biases: Tensor,
        is_media: Tensor | None,
        *,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        """`route_biased` by `router(x)`, which a backend may fuse as in `route_tokens`."""
        return self.route_biased(router(x), top_k, biases, is_media, scale=scale)

    def quantize(
        self, x: Tensor, format: Literal["fp8", "fp4", "fp4_e4m3"]
    ) -> tuple[Tensor, Tensor]:
        """Return the codes and scales, both uint8, of bfloat16 [T, d]. For `quantized_weights`.

        Each run of channels has a scale s, from its largest magnitude a. A code is x / s, clamped
        to the type's range and rounded to nearest, ties to even, keeping the sign of a zero. E2M1
        codes go two to a byte, the even channel in the low nibble. up(z) is the least power of two
        that is at least z, and E8M0 stores it as its exponent plus 127.

            format    run  codes  scale
            fp8       32   E4M3   E8M0: up(max(a, 1e-4) * (1 / 448))
            fp4       32   E2M1   E8M0: up(max(a, 6 * 2 ** -126) * (1 / 6))
            fp4_e4m3  16   E2M1   E4M3: max(a, 6 * 2 ** -9) / 6, at most 448, rounded to nearest
        """
        raise lacks(self, "quantisers")

    def hyper_connection(self, spec: HyperConnectionSpec) -> HyperConnection:
        """Needed, with `collapse`, for the feature `hyper_connections`."""
        raise lacks(self, "hyper-connections")

    def collapse(self, streams: Tensor, weights: Tensor) -> Tensor:
        """Return [T, d]: the sum of [T, n, d] streams, in order, by float32 [T, n] weights."""
        raise lacks(self, "hyper-connections")

    def engram(self, spec: EngramSpec) -> Engram:
        """Needed for the feature `engram`."""
        raise lacks(self, "Engram")
