"""Products with packed weights, whose inputs are not quantised."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from deepinfer_core.api import Backends, Mixture, MlpWeights, Weight
from deepinfer_core.api.weights import Codes
from deepinfer_core.testing.gemm import (
    check_moving,
    check_rewriting,
    check_rows,
    check_unnamed,
    held_experts,
    some_picks,
    uneven_picks,
)
from deepinfer_core.testing.kit import Kit, Suite, shapes


class Layout(NamedTuple):
    """All that a kernel may depend on, of a `Weight`, but for its shape."""

    format: Codes
    group_size: int = 0
    scales: torch.dtype | None = None
    zeros: bool = False
    row_scales: bool = False
    order: bool = False

    @classmethod
    def of(cls, weight: Weight) -> Layout:
        scales = None if weight.scales is None else weight.scales.dtype
        has = (tensor is not None for tensor in (weight.zeros, weight.row_scales, weight.order))
        return cls(weight.format, weight.group_size, scales, *has)

    def __repr__(self) -> str:
        extras = [name for name in ("zeros", "row_scales", "order") if getattr(self, name)]
        return "+".join([f"{self.format}/{self.group_size}".removesuffix("/0"), *extras])


PLAIN = Layout("plain")
FP8_ROWS = Layout("e4m3", row_scales=True)
FP8_BLOCKS = Layout("e4m3", 128, torch.float32)
MXFP4 = Layout("e2m1", 32, torch.bfloat16)
NVFP4 = Layout("e2m1", 16, torch.uint8, row_scales=True)
INT4 = Layout("int4", 128, torch.float32)
INT4_ZEROS = Layout("int4", 48, torch.float32, zeros=True)
ACT_ORDER = Layout("int4", 32, torch.float32, zeros=True, order=True)
LAYOUTS = FP8_ROWS, FP8_BLOCKS, MXFP4, NVFP4, INT4, INT4_ZEROS, ACT_ORDER

_TYPICAL_CODE = {"e4m3": 50, "e2m1": 3, "int4": 5}


def random_weight(kit: Kit, layout: Layout, *shape: int) -> Weight:
    """Every scale differs from its neighbours. The product keeps about the size of its input."""
    *stack, rows, columns = shape
    if layout == PLAIN:
        return Weight(kit.random(*shape, scale=columns**-0.5))

    def factors(size: float, *shape: int) -> Tensor:
        return kit.random(*shape, scale=0.5, dtype=torch.float32).exp() * size

    def e4m3(values: Tensor) -> Tensor:
        return values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)

    size = columns**-0.5 / _TYPICAL_CODE[layout.format]
    if layout.format == "e4m3":
        weight = Weight(e4m3(kit.random(*shape, scale=50)), "e4m3")
    else:
        weight = Weight(kit.random_bytes(0, 256, *stack, rows, columns // 2), layout.format)
    if layout.row_scales:
        weight, size = replace(weight, row_scales=factors(size, *stack, rows)), 1
    if layout.scales:
        groups = *stack, rows, -(-columns // layout.group_size)
        scales = factors(size, *groups)
        scales = e4m3(scales) if layout.scales == torch.uint8 else scales.to(layout.scales)
        zeros = kit.random_bytes(0, 16, *groups) if layout.zeros else None
        weight = replace(weight, scales=scales, group_size=layout.group_size, zeros=zeros)
    if layout.order:
        order = kit.random(*stack, columns, dtype=torch.float32).argsort()
        weight = replace(weight, order=order.int())
    return weight


def _mlp(kit: Kit, layouts: tuple[Layout, Layout], d: int, width: int, *stack: int) -> MlpWeights:
    gate_up = random_weight(kit, layouts[0], *stack, 2 * width, d)
    return MlpWeights(gate_up, random_weight(kit, layouts[1], *stack, d, width))


class PackedSuite(Suite):
    kinds = ("gemm", "dispatch")
    features = frozenset({"packed_weights", "experts"})
    special_features = frozenset({"packed_weights"})

    @shapes(
        small=[(19, 72, 168, layout) for layout in LAYOUTS],
        real=[(700, 6144, 4096, layout) for layout in LAYOUTS],
    )
    def test_packed_linear(self, kit: Kit, shape: tuple[int, int, int, Layout]) -> None:
        rows, out, width, layout = shape
        x, weight = kit.random(rows, width + 32)[:, 32:], random_weight(kit, layout, out, width)
        # A router or a head has float32 results, and a projection may have a bias.
        wide = layout in (FP8_BLOCKS, ACT_ORDER)
        bias, out_dtype = (None, torch.float32) if wide else (kit.random(out), None)
        ours = kit.backends.gemm.linear(weight.map(Tensor.clone), bias=bias, out_dtype=out_dtype)
        expected = kit.reference.gemm.linear(weight, bias=bias, out_dtype=out_dtype)(x)
        check_rows(kit, ours, expected, x)
        assert ours(x[:0]).shape == (0, out)

    @shapes(
        small=[(5, 64, 88, pair) for pair in ((NVFP4, ACT_ORDER), (ACT_ORDER, PLAIN))]
        + [(5, 64, 88, (PLAIN, FP8_ROWS))],
        real=[(700, 4096, 14336, (INT4, INT4))],
    )
    def test_packed_mlp(self, kit: Kit, shape: tuple[int, int, int, tuple[Layout, Layout]]) -> None:
        rows, d, width, layouts = shape
        x, weights = kit.random(rows, d), _mlp(kit, layouts, d, width)
        ours = kit.backends.gemm.mlp(weights.map(Tensor.clone))  # It may repack its own in place.
        check_rows(kit, ours, kit.reference.gemm.mlp(weights)(x), x)

    @shapes(
        small=[
            (9, 64, 48, 4, 2, pair)
            for pair in ((NVFP4, FP8_ROWS), (ACT_ORDER, ACT_ORDER), (PLAIN, MXFP4), (INT4, PLAIN))
        ],
        real=[(700, 2048, 768, 32, 8, pair) for pair in ((FP8_BLOCKS, MXFP4), (ACT_ORDER, NVFP4))],
    )
    def test_packed_experts(
        self, kit: Kit, shape: tuple[int, int, int, int, int, tuple[Layout, Layout]]
    ) -> None:
        rows, d, width, experts, k, layouts = shape
        weights = _mlp(kit, layouts, d, width, experts)
        ids = uneven_picks(kit, rows, experts, k)
        factors = kit.random(rows, k, dtype=torch.float32).sigmoid()
        inputs = kit.random(rows, d), ids, factors

        def build(backends: Backends) -> Mixture:
            load = partial(held_experts, weights.map(Tensor.clone))
            return backends.dispatch.mixture(experts, load, gemm=backends.gemm)

        ours, expected = build(kit.backends), build(kit.reference)(*inputs)
        check_rows(kit, ours, expected, *inputs)
        assert ours(*(tensor[:0] for tensor in inputs)).shape == (0, d)

    def test_packed_picks_that_name_no_expert(self, kit: Kit) -> None:
        check_unnamed(kit, _mlp(kit, (ACT_ORDER, ACT_ORDER), 64, 48, 3), kit.random(9, 64))

    def test_packed_experts_that_move(self, kit: Kit) -> None:
        check_moving(kit, _mlp(kit, (NVFP4, ACT_ORDER), 64, 48, 3), kit.random(9, 64))

    def test_packed_weights_written_again(self, kit: Kit) -> None:
        gemm, x, mlp = kit.backends.gemm, kit.random(3, 64), partial(_mlp, kit, (NVFP4, ACT_ORDER))
        check = partial(check_rewriting, required=self.rewrites)
        check(lambda: gemm.linear(random_weight(kit, ACT_ORDER, 48, 64), bias=kit.random(48)), x)
        check(lambda: gemm.mlp(mlp(64, 48)), x)
        check(lambda: gemm.experts(mlp(64, 48, 3)), x, *some_picks(kit, len(x)))
