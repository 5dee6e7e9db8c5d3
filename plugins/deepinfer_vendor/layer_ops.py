"""TileKernels: norms, casts, the biased router, hyper-connections and Engram."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Literal

import torch
from torch import Tensor

from deepinfer_core.api import (
    Batch,
    Engram,
    EngramSpec,
    GroupedRouting,
    HyperConnection,
    HyperConnectionSpec,
    LayerOps,
    Residual,
    Target,
)
from deepinfer_vendor.formats import WIDTH_STEP, cast_to_bytes, norm
from deepinfer_vendor.probe import Chip

STREAMS = 4
MAX_NORM_WIDTH = 8192
MAX_TOP_K = 32
MAX_SPLITS = 16
MIN_SPLIT_WIDTH = 256
TF32_BITS = -1 << 13


class TileKernels(LayerOps):
    """Which backend runs an operation depends on its widths, and never on the number of tokens."""

    def __init__(self, target: Target, chip: Chip, base: LayerOps) -> None:
        self._base, self._kernels = base, import_module("tile_kernels")

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        if gain.dtype != x.dtype or len(gain) % 16 or len(gain) > MAX_NORM_WIDTH:
            return self._base.rms_norm(x, gain, eps)
        return norm(x, gain, eps)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, gain: Tensor, eps: float, *, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        return self._base.add_rms_norm(x, residual, gain, eps, scale=scale)

    def route(self, logits: Tensor, top_k: int, *, renormalize: bool) -> tuple[Tensor, Tensor]:
        return self._base.route(logits, top_k, renormalize=renormalize)

    def route_grouped(
        self, logits: Tensor, top_k: int, bias: Tensor, rule: GroupedRouting
    ) -> tuple[Tensor, Tensor]:
        return self._base.route_grouped(logits, top_k, bias, rule)

    def sigmoid_gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return self._base.sigmoid_gate(x, logits)

    def route_biased(
        self, logits: Tensor, top_k: int, biases: Tensor, is_media: Tensor | None, *, scale: float
    ) -> tuple[Tensor, Tensor]:
        if logits.shape[1] % 4 or top_k > MAX_TOP_K:
            return self._base.route_biased(logits, top_k, biases, is_media, scale=scale)
        ids, weights = self._kernels.moe.moe_topk_gate_forward(
            # The kernel traps on what is not finite, and a padding token's logits may be anything.
            logits.nan_to_num().contiguous(),
            top_k,
            use_shared_as_routed=False,
            num_shared_experts=0,
            routed_scaling_factor=scale,
            ep_rank=0,
            bias=biases[0],
            image_bias=None if is_media is None else biases[1],
            image_token_mask=is_media,
        )
        return ids.int(), weights

    def quantize(
        self, x: Tensor, format: Literal["fp8", "fp4", "fp4_e4m3"]
    ) -> tuple[Tensor, Tensor]:
        # By an E4M3 scale the library multiplies with a reciprocal, which rounds ties otherwise.
        if format == "fp4_e4m3" or x.shape[1] % WIDTH_STEP or not len(x):
            return self._base.quantize(x, format)
        return cast_to_bytes(x, format)

    def hyper_connection(self, spec: HyperConnectionSpec) -> HyperConnection:
        width = len(spec.gain)
        if not _mixable(spec.projection.shape[1] // width, width):
            return self._base.hyper_connection(spec)
        return _HyperConnection(spec, self)

    def collapse(self, streams: Tensor, weights: Tensor) -> Tensor:
        tokens, n, width = streams.shape
        if not (tokens and _mixable(n, width)):
            return self._base.collapse(streams, weights)
        out = streams.new_empty(tokens, width)
        self._kernels.mhc.mhc_pre_apply_mix_fwd(streams.contiguous(), weights.contiguous(), out)
        return out

    def engram(self, spec: EngramSpec) -> Engram:
        base, (n, width) = self._base.engram(spec), spec.gain.shape
        fits = n == STREAMS and width >= 512 and width % 256 == 0 and len(spec.table) < 2**31
        return _Engram(spec, base) if fits else base


def _mixable(streams: int, width: int) -> bool:
    return streams == STREAMS and width % WIDTH_STEP == 0


class _HyperConnection(HyperConnection):
    """The library's fused entry collapses by this sublayer's own `pre`, so it cannot serve."""

    def __init__(self, spec: HyperConnectionSpec, ops: LayerOps) -> None:
        self._spec, self._ops = spec, ops
        self._mhc, self._deep_gemm = import_module("tile_kernels").mhc, import_module("deep_gemm")
        # The product keeps 10 bits of a weight, and the model wants all. So it runs on two parts.
        high = (spec.projection.view(torch.int32) & TF32_BITS).view(torch.float32)
        self._parts = high, spec.projection - high
        # The same for every batch, so that a token's sums have one order.
        self._splits = min(MAX_SPLITS, high.shape[1] // MIN_SPLIT_WIDTH)

    def enter(self, streams: Tensor, pre: Tensor) -> tuple[Tensor, Residual]:
        spec, tokens = self._spec, len(streams)
        next_pre, post = (pre.new_empty(tokens, STREAMS) for _ in range(2))
        logits, comb = (pre.new_empty(tokens, STREAMS, STREAMS) for _ in range(2))
        if tokens:
            mixes = self._mixes(streams.flatten(1))
            self._mhc.mhc_pre_split_mixes_fwd(
                mixes, spec.scales, spec.base, next_pre, post, logits.flatten(1), 2.0, spec.eps
            )
            self._mhc.mhc_sinkhorn_fwd(logits, comb, spec.iterations, spec.eps)
        x = self._ops.rms_norm(self._ops.collapse(streams, pre), spec.gain, spec.norm_eps)
        return x, Residual(streams, next_pre, post, comb)

    def leave(self, output: Tensor, residual: Residual) -> Tensor:
        if not len(output):
            return residual.streams
        given = output, residual.streams, residual.post[..., None], residual.comb
        streams: Tensor = self._mhc.mhc_post_fwd(*(tensor[None] for tensor in given))[0]
        return streams

    def _mixes(self, x: Tensor) -> Tensor:
        (tokens, width), count, new = x.shape, len(self._spec.base), self._spec.base.new_empty
        products, squares = new(2, self._splits, tokens, count), new(2, self._splits, tokens)
        for part, product, square in zip(self._parts, products, squares, strict=True):
            self._deep_gemm.tf32_hc_prenorm_gemm(x, part, product, square, self._splits)
        mixes, partials = new(tokens, count), 2 * self._splits
        self._mhc.mhc_reduce_partials_and_rmsnorm_fwd(
            products.view(partials, tokens, 1, count),
            squares.view(partials, tokens, 1),
            new(tokens, 1, count),
            new(tokens, 1),
            mixes,
            2 * width,  # Both parts have summed the squares.
            self._spec.norm_eps,
            partials,
        )
        return mixes


class _Engram(Engram):
    """The library has no way to the table, which stays with the other backend."""

    def __init__(self, spec: EngramSpec, base: Engram) -> None:
        self._spec, self._base, self.capturable = spec, base, base.capturable
        self._kernels, device = import_module("tile_kernels").engram, spec.token_map.device
        primes = torch.tensor([spec.primes], dtype=torch.int32, device=device)
        sizes = primes.flatten(1)
        multipliers = torch.tensor([spec.multipliers], device=device)
        self._constants = multipliers, primes, (sizes.cumsum(1) - sizes).int()
        self._back = torch.arange(len(spec.multipliers), device=device)

    def hash(self, batch: Batch) -> Tensor:
        positions = batch.positions[:, None] - self._back
        tokens = batch.history[batch.token_rows[:, None], positions.clamp(min=0)]
        cut = ((positions < 0) | (tokens < 0)).cumsum(1) > 0
        ngrams = self._spec.token_map[tokens.clamp(min=0)].masked_fill(cut, self._spec.pad)
        rows: Tensor = self._kernels.engram_hash(ngrams.int(), *self._constants)[0]
        return rows.long()

    def fetch(self, rows: Tensor) -> Callable[[], Tensor]:
        return self._base.fetch(rows)

    def gate(self, streams: Tensor, keys_value: Tensor, is_media: Tensor) -> Tensor:
        out: Tensor = self._kernels.engram_gate_fwd(
            streams.contiguous(),
            keys_value.contiguous(),
            self._spec.gain,
            self._spec.eps,
            clamp_value=1e-6,
            save_for_backward=False,
            image_token_mask=is_media,
            inplace=True,
        )[0]
        return out
