"""Norms, routers and gates."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from deepinfer_core.api import GroupedRouting, LayerOps, Rewritable, Weight
from deepinfer_core.testing.kit import Kit, Suite, shapes


class LayerOpsSuite(Suite):
    kinds = ("layer_ops",)

    @shapes(small=[(9, 72)], real=[(300, 4096), (300, 576)])
    def test_rms_norm(self, kit: Kit, shape: tuple[int, int]) -> None:
        x, gain = kit.random(*shape, scale=0.01), kit.random(shape[1])

        def ours(x: Tensor) -> Tensor:
            return kit.backends.layer_ops.rms_norm(x, gain, 1e-4)

        kit.assert_close(ours(x), kit.reference.layer_ops.rms_norm(x, gain, 1e-4))
        kit.assert_rowwise(ours, [x], [1, 7])

    @shapes(small=[(9, 72)], real=[(300, 4096), (300, 576)])
    def test_add_rms_norm(self, kit: Kit, shape: tuple[int, int]) -> None:
        inputs = kit.random(*shape), kit.random(*shape)
        gain = kit.random(shape[1], dtype=torch.float32)

        def ours(x: Tensor, residual: Tensor) -> Tensor:
            both = kit.backends.layer_ops.add_rms_norm(x, residual, gain, 1e-5, scale=0.22)
            return torch.stack(both, dim=1)

        expected = kit.reference.layer_ops.add_rms_norm(*inputs, gain, 1e-5, scale=0.22)
        kit.assert_close(ours(*(tensor.clone() for tensor in inputs)), torch.stack(expected, dim=1))
        kit.assert_rowwise(ours, inputs, [1, 7])

    @shapes(small=[(9, 72)], real=[(300, 3840)])
    def test_sandwich_norm(self, kit: Kit, shape: tuple[int, int]) -> None:
        inputs = kit.random(*shape, scale=5), kit.random(*shape)
        first, second = kit.random(2, shape[1], dtype=torch.float32)

        def run(ops: LayerOps, x: Tensor, residual: Tensor) -> Tensor:
            return torch.stack(
                ops.sandwich_norm(x.clone(), first, residual.clone(), second, 0.1), 1
            )

        ours = partial(run, kit.backends.layer_ops)
        kit.assert_close(ours(*inputs), run(kit.reference.layer_ops, *inputs))
        kit.assert_rowwise(ours, inputs, [1, 7])

    @shapes(small=[(21, 6, 3), (5, 40, 8)], real=[(3000, 32, 8), (300, 128, 8)])
    def test_route(self, kit: Kit, shape: tuple[int, int, int]) -> None:
        rows, experts, k = shape
        # Rounded, so that ties are common.
        logits = kit.random(rows, experts, scale=2, dtype=torch.float32).round()
        route = kit.backends.layer_ops.route
        for renormalize in (False, True):
            ids, weights = route(logits, k, renormalize=renormalize)
            expected = kit.reference.layer_ops.route(logits, k, renormalize=renormalize)
            torch.testing.assert_close((ids, weights), expected, rtol=1e-5, atol=0)
        kit.assert_rowwise(lambda logits: route(logits, k, renormalize=True)[1], [logits], [1, 4])

    @shapes(small=[(9, 72, 6, 3)], real=[(3000, 2048, 128, 8), (300, 2880, 32, 4)])
    def test_route_tokens(self, kit: Kit, shape: tuple[int, int, int, int]) -> None:
        rows, width, experts, k = shape
        # Such sums are exact in any order, so ties are common and no rounding can break them.
        x, weight = kit.random(rows, width).sign(), kit.random(experts, width).sign() / 32
        for renormalize, bias in ((False, None), (True, kit.random(experts).round())):
            linear = kit.backends.gemm.linear(
                Weight(weight.clone()), bias=bias, out_dtype=torch.float32
            )
            router = linear.run if isinstance(linear, Rewritable) else linear
            route = kit.backends.layer_ops.route_tokens
            ours = partial(route, router=router, top_k=k, renormalize=renormalize)
            logits = x.float() @ weight.float().T + (0 if bias is None else bias)
            expected = kit.reference.layer_ops.route(logits, k, renormalize=renormalize)
            torch.testing.assert_close(ours(x), expected, rtol=1e-5, atol=0)
        kit.assert_rowwise(lambda x: ours(x)[1], [x], [1, 4])

    def test_route_keeps_padding_in_range(self, kit: Kit) -> None:
        logits = torch.tensor([[torch.nan] * 6, [-torch.nan] * 6, [-torch.inf] * 6])
        ids, _ = kit.backends.layer_ops.route(logits.to(kit.device), 3, renormalize=True)
        assert all(len(set(row) & set(range(6))) == 3 for row in ids.tolist())

    @shapes(small=[(9, 72)], real=[(300, 4096)])
    def test_sigmoid_gate(self, kit: Kit, shape: tuple[int, int]) -> None:
        x, logits = kit.random(shape[0], 2 * shape[1], scale=3).chunk(2, dim=1)
        gate = kit.backends.layer_ops.sigmoid_gate
        for each in (logits, logits[:, :1].float()):
            kit.assert_close(gate(x, each), (x * each.float().sigmoid()).to(x.dtype))
            kit.assert_rowwise(gate, [x, each], [1, 7])


class GroupedRoutingSuite(Suite):
    kinds = ("layer_ops",)
    features = frozenset({"grouped_routing"})

    @shapes(
        small=[(9, 15, 4, 5, 2), (5, 12, 3, 1, 1)],
        real=[(3000, 256, 8, 8, 4), (300, 384, 8, 1, 1), (300, 160, 8, 1, 1)],
    )
    def test_route_grouped(self, kit: Kit, shape: tuple[int, int, int, int, int]) -> None:
        rows, experts, k, groups, top_groups = shape
        # So few values that ties are common, and that no rounding can change the order of others.
        logits = kit.random(rows, experts, dtype=torch.float32).round().clamp(0, 1)
        bias = kit.random(experts, dtype=torch.float32).round() - 2
        route = kit.backends.layer_ops.route_grouped
        for renormalize in (False, True):
            rule = GroupedRouting(groups, top_groups, renormalize, scale=2.5)
            expected = kit.reference.layer_ops.route_grouped(logits, k, bias, rule)
            torch.testing.assert_close(route(logits, k, bias, rule), expected, rtol=1e-5, atol=0)
        kit.assert_rowwise(lambda logits: route(logits, k, bias, rule)[1], [logits], [1, 4])
        ids, _ = route(torch.full_like(logits[:1], torch.nan), k, bias, rule)
        assert len(set(ids[0].tolist()) & set(range(experts))) == k, "padding is out of range"
