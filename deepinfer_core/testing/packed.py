"""Products with packed weights."""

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
    may_round_input: bool = False

    @classmethod
    def of(cls, weight: Weight) -> Layout:
        scales = None if weight.scales is None else weight.scales.dtype
        optional = weight.zeros, weight.row_scales, weight.order
        zeros, rows, order = (tensor is not None for tensor in optional)
        rounds = weight.may_round_input
        return cls(weight.format, weight.group_size, scales, zeros, rows, order, rounds)

    def __repr__(self) -> str:
        extras = [name for name in self._fields[3:] if getattr(self, name)]
        return "+".join([f"{self.format}/{self.group_size}".removesuffix("/0"), *extras])


PLAIN = Layout("plain")
FP8_ROWS = Layout("e4m3", row_scales=True)
FP8_BLOCKS = Layout("e4m3", 128, torch.float32)
MXFP4 = Layout("e2m1", 32, torch.bfloat16)
NVFP4 = Layout("e2m1", 16, torch.uint8, row_scales=True)
INT4 = Layout("int4", 128, torch.float32)
INT4_ZEROS = Layout("int4", 48, torch.float32, zeros=True)
ACT_ORDER = Layout("int4", 32, torch.float32, zeros=True, order=True)
W8A8_ROWS, W8A8_BLOCKS = (each._replace(may_round_input=True) for each in (FP8_ROWS, FP8_BLOCKS))
LAYOUTS = FP8_ROWS, FP8_BLOCKS, W8A8_ROWS, W8A8_BLOCKS, MXFP4, NVFP4, INT4, INT4_ZEROS, ACT_ORDER

_PAIRS = (NVFP4, ACT_ORDER), (W8A8_BLOCKS, W8A8_ROWS)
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
        codes = kit.random(*shape, scale=50)
        codes = _coarse(codes, 16) if layout.may_round_input else codes
        weight = Weight(e4m3(codes), "e4m3", may_round_input=layout.may_round_input)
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


def _coarse(values: Tensor, step: float) -> Tensor:
    return (values / step).round().clamp(-15, 15) * step


def mlp_input(kit: Kit, rows: int, weights: MlpWeights) -> Tensor:
    """If the activation may be rounded to FP8, the first product is made exact in any hardware.

    Otherwise a last bit of it would now and then move a whole step of FP8.
    """
    x = kit.random(rows, weights.gate_up.shape[1])
    return _coarse(x, 1 / 4) if weights.down.may_round_input else x


def random_mlp(
    kit: Kit, layouts: tuple[Layout, Layout], d: int, width: int, *stack: int
) -> MlpWeights:
    gate_up = random_weight(kit, layouts[0], *stack, 2 * width, d)
    down = random_weight(kit, layouts[1], *stack, d, width)
    return MlpWeights(_with_rounded_scales(kit, gate_up), _with_rounded_scales(kit, down))


def _with_rounded_scales(kit: Kit, weight: Weight) -> Weight:
    """A backend may round them or not. `test_packed_linear` bounds what that changes."""
    if weight.format != "int4" or weight.scales is None:
        return weight
    return replace(weight, scales=weight.scales.to(kit.dtype).to(weight.scales.dtype))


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
        wide = layout in (FP8_BLOCKS, W8A8_BLOCKS, ACT_ORDER)
        bias, out_dtype = (None, torch.float32) if wide else (kit.random(out), None)
        ours = kit.backends.gemm.linear(weight.map(Tensor.clone), bias=bias, out_dtype=out_dtype)
        expected = kit.reference.gemm.linear(weight, bias=bias, out_dtype=out_dtype)(x)
        check_rows(kit, ours, expected, x)
        assert ours(x[:0]).shape == (0, out)

    @shapes(
        small=[(5, 64, 88, pair) for pair in ((NVFP4, ACT_ORDER), (ACT_ORDER, PLAIN))]
        + [(5, 64, 88, (first, W8A8_ROWS)) for first in (PLAIN, W8A8_BLOCKS)],
        real=[(700, 4096, 14336, (layout, layout)) for layout in (INT4, W8A8_ROWS)],
    )
    def test_packed_mlp(self, kit: Kit, shape: tuple[int, int, int, tuple[Layout, Layout]]) -> None:
        rows, d, width, layouts = shape
        weights = random_mlp(kit, layouts, d, width)
        x = mlp_input(kit, rows, weights)
        ours = kit.backends.gemm.mlp(weights.map(Tensor.clone))  # It may repack its own in place.
        check_rows(kit, ours, kit.reference.gemm.mlp(weights)(x), x)

    @shapes(
        small=[
            (9, 64, 48, 4, 2, pair)
            for pair in ((NVFP4, FP8_ROWS), (ACT_ORDER, ACT_ORDER), (PLAIN, MXFP4), (INT4, PLAIN))
        ]
        + [(9, 64, 48, 4, 2, (W8A8_ROWS, W8A8_ROWS))],
        real=[
            (700, 2048, 768, 32, 8, pair)
            for pair in ((FP8_BLOCKS, MXFP4), (ACT_ORDER, NVFP4), (W8A8_BLOCKS, W8A8_BLOCKS))
        ],
    )
    def test_packed_experts(
        self, kit: Kit, shape: tuple[int, int, int, int, int, tuple[Layout, Layout]]
    ) -> None:
        rows, d, width, experts, k, layouts = shape
        weights = random_mlp(kit, layouts, d, width, experts)
        ids = uneven_picks(kit, rows, experts, k)
        factors = kit.random(rows, k, dtype=torch.float32).sigmoid()
        inputs = mlp_input(kit, rows, weights), ids, factors

        def build(backends: Backends) -> Mixture:
            load = partial(held_experts, weights.map(Tensor.clone))
            return backends.dispatch.mixture(experts, load, gemm=backends.gemm)

        ours, expected = build(kit.backends), build(kit.reference)(*inputs)
        check_rows(kit, ours, expected, *inputs)
        assert ours(*(tensor[:0] for tensor in inputs)).shape == (0, d)

    @shapes(small=_PAIRS, real=[])
    def test_packed_picks_that_name_no_expert(self, kit: Kit, shape: tuple[Layout, Layout]) -> None:
        check_unnamed(kit, random_mlp(kit, shape, 64, 48, 3), kit.random(9, 64))

    @shapes(small=_PAIRS, real=[])
    def test_packed_experts_that_move(self, kit: Kit, shape: tuple[Layout, Layout]) -> None:
        check_moving(kit, random_mlp(kit, shape, 64, 48, 3), kit.random(9, 64))

    @shapes(small=_PAIRS, real=[])
    def test_packed_weights_written_again(self, kit: Kit, shape: tuple[Layout, Layout]) -> None:
        gemm, x, mlp = kit.backends.gemm, kit.random(3, 64), partial(random_mlp, kit, shape)
        check = partial(check_rewriting, required=self.rewrites)
        check(lambda: gemm.linear(random_weight(kit, shape[1], 48, 64), bias=kit.random(48)), x)
        check(lambda: gemm.mlp(mlp(64, 48)), x)
        check(lambda: gemm.experts(mlp(64, 48, 3)), x, *some_picks(kit, len(x)))
