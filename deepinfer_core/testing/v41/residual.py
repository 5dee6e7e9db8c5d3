"""Hyper-connections, Engram and the biased router."""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_core.api import EngramSpec, HyperConnectionSpec, Residual, Rewritable, Weight
from deepinfer_core.testing.kit import Cache, Kit, Suite, shapes

FLOAT = torch.float32


def _flatten(x: Tensor, residual: Residual) -> Tensor:
    return torch.cat([part.flatten(1).float() for part in (x, *vars(residual).values())], dim=1)


def _engram(kit: Kit, n: int, d: int, ngram: int, heads: int, width: int, size: int) -> EngramSpec:
    """Its table is left unfilled. Moduli need not be prime for a test."""
    moduli = torch.arange(size, size + (ngram - 1) * heads).view(-1, heads)
    height = int(moduli.sum())
    return EngramSpec(
        token_map=torch.arange(1000, device=kit.device) * 7919 % 99_092,
        pad=2,
        multipliers=(76632096046245, 4839876093313, 35959672319349, 92987337458391)[-ngram:],
        primes=tuple(map(tuple, moduli.tolist())),
        table=torch.zeros(height, width, dtype=torch.uint8),
        scales=torch.zeros(height, width // 32, dtype=torch.uint8),
        gain=kit.random(n, d, dtype=FLOAT),
        eps=1e-20,
        dtype=kit.dtype,
    )


class ResidualSuite(Suite):
    kinds = ("layer_ops",)
    features = frozenset({"hyper_connections", "engram", "biased_routing"})

    @shapes(small=[(19, 4, 128, 20), (9, 3, 96, 2)], real=[(2200, 4, 5120, 20)])
    def test_hyper_connection(self, kit: Kit, shape: tuple[int, int, int, int]) -> None:
        rows, n, d, iterations = shape
        spec = HyperConnectionSpec(
            projection=kit.random(n * (n + 2), n * d, scale=(n * d) ** -0.5, dtype=FLOAT),
            base=kit.random(n * (n + 2), dtype=FLOAT),
            scales=torch.tensor([0.5, 1.0, 1.5], device=kit.device),
            gain=1 + kit.random(d, scale=0.2),
            iterations=iterations,
            eps=1e-6,
            norm_eps=1e-20,
        )
        streams, output = kit.random(rows, n, d, scale=3), kit.random(rows, d)
        pre = kit.random(rows, n, dtype=FLOAT).sigmoid()
        twin = kit.reference.layer_ops.hyper_connection(spec)
        x, residual = twin.enter(streams, pre)
        left, collapsed = (
            twin.leave(output, residual),
            kit.reference.layer_ops.collapse(streams, pre),
        )
        ours, inputs = (
            kit.backends.layer_ops.hyper_connection(spec),
            [output, *vars(residual).values()],
        )

        def cross(output: Tensor, *parts: Tensor) -> Tensor:
            return _flatten(*ours.cross(output.clone(), Residual(*map(torch.clone, parts))))

        for count in (rows, 1, 7):
            our_x, our_residual = ours.enter(streams[:count].clone(), pre[:count])
            kit.assert_close(our_x, x[:count])
            expected = {name: tensor[:count] for name, tensor in vars(residual).items()}
            torch.testing.assert_close(vars(our_residual), expected, rtol=1e-3, atol=1e-4)
        kit.assert_close(kit.backends.layer_ops.collapse(streams, pre), collapsed)
        our_left = ours.leave(output.clone(), Residual(*map(torch.clone, inputs[1:])))
        kit.assert_close(our_left, left)
        assert torch.equal(cross(*inputs), _flatten(*ours.enter(our_left, residual.pre)))
        kit.assert_rowwise(cross, inputs, [1, 7, rows // 2])

    @shapes(
        small=[(4, 128, 4, 2, 64, 200), (3, 96, 2, 3, 32, 50)],
        # The table's last rows lie past 2 ** 31 bytes.
        real=[(4, 5120, 4, 8, 256, 400_000)],
    )
    def test_engram_rows(self, kit: Kit, shape: tuple[int, int, int, int, int, int]) -> None:
        spec, cache = _engram(kit, *shape), Cache(kit, {}, 16, rows=2, length=64)
        history = cache.rows.history.random_(0, 1000, generator=kit.generator)
        history[1, 20:23], history[2, 40] = ~history[1, 20:23], ~0
        batches = [
            cache.batch([(1, 24), (2, 1)]),
            cache.batch([(1, 1), (2, 60)], decodes=1),
            cache.batch([(2, 3), (1, 2)], decodes=2, padding=2),
        ]
        twin, generator = kit.reference.layer_ops.engram(spec), torch.Generator().manual_seed(0)
        used = torch.cat([twin.hash(batch) for batch in batches]).flatten().cpu()
        codes = torch.randn(len(used), spec.table.shape[1], generator=generator) * 50
        spec.table[used] = codes.to(torch.float8_e4m3fn).view(torch.uint8)
        spec.scales[used] = spec.scales[used].random_(118, 124, generator=generator)

        ours = kit.backends.layer_ops.engram(spec)
        for batch in batches:
            real, rows, expected = int(batch.query_starts[-1]), ours.hash(batch), twin.hash(batch)
            assert torch.equal(rows[:real], expected[:real])
            assert ((rows >= 0) & (rows < len(spec.table))).all()
            assert torch.equal(ours.fetch(rows)()[:real], twin.fetch(expected)()[:real])

    @shapes(small=[(19, 4, 128), (9, 3, 96)], real=[(2200, 4, 5120)])
    def test_engram_gate(self, kit: Kit, shape: tuple[int, int, int]) -> None:
        rows, n, d = shape
        spec = _engram(kit, n, d, 2, 1, 32, 10)
        is_media = torch.arange(rows, device=kit.device) % 3 == 1
        inputs = kit.random(rows, n, d), kit.random(rows, n + 1, d, scale=3), is_media
        gate = kit.backends.layer_ops.engram(spec).gate
        ours = gate(*map(torch.clone, inputs))
        kit.assert_close(ours, kit.reference.layer_ops.engram(spec).gate(*inputs))
        assert torch.equal(ours[is_media], inputs[0][is_media])
        kit.assert_rowwise(gate, inputs, [1, 7])

    @shapes(small=[(21, 12, 3), (9, 5, 2)], real=[(3000, 384, 6), (300, 128, 3)])
    def test_route_biased(self, kit: Kit, shape: tuple[int, int, int]) -> None:
        rows, experts, k = shape
        # Few distinct values, so that ties are common and near-ties absent.
        logits = kit.random(rows, experts, scale=3, dtype=FLOAT).round()
        biases = kit.random(2, experts, dtype=FLOAT).sign() / 4
        is_media = torch.arange(rows, device=kit.device) % 3 == 1

        def ours(logits: Tensor, is_media: Tensor | None) -> tuple[Tensor, Tensor]:
            return kit.backends.layer_ops.route_biased(logits, k, biases, is_media, scale=1.5)

        for flags in (None, is_media):
            expected = kit.reference.layer_ops.route_biased(logits, k, biases, flags, scale=1.5)
            torch.testing.assert_close(ours(logits, flags), expected, rtol=1e-4, atol=0)
        kit.assert_rowwise(lambda *given: ours(*given)[1], [logits, is_media], [1, 4])
        ids, _ = ours(torch.full_like(logits, torch.nan), None)
        assert ((ids >= 0) & (ids < experts)).all()

    @shapes(small=[(21, 64, 12, 3)], real=[(3000, 5120, 384, 6), (300, 5120, 128, 3)])
    def test_route_tokens_biased(self, kit: Kit, shape: tuple[int, int, int, int]) -> None:
        rows, d, experts, k = shape
        # With whole numbers the logits are exact in any order.
        x, weight = (kit.random(count, d, scale=0.3).round() for count in (rows, experts))
        weight, biases = weight / 4, kit.random(2, experts, dtype=FLOAT).sign() / 4
        is_media = torch.arange(rows, device=kit.device) % 3 == 1
        router = kit.backends.gemm.linear(Weight(weight), out_dtype=FLOAT)
        router = router.run if isinstance(router, Rewritable) else router

        def ours(x: Tensor, is_media: Tensor) -> tuple[Tensor, Tensor]:
            route = kit.backends.layer_ops.route_tokens_biased
            return route(x, router, k, biases, is_media, scale=1.5)

        logits = x.float() @ weight.float().T
        expected = kit.reference.layer_ops.route_biased(logits, k, biases, is_media, scale=1.5)
        torch.testing.assert_close(ours(x, is_media), expected, rtol=1e-4, atol=0)
        kit.assert_rowwise(lambda *given: ours(*given)[1], [kit.random(rows, d), is_media], [1, 4])

    def test_rms_norm_takes_a_slice_of_wider_rows(self, kit: Kit) -> None:
        ops = kit.backends.layer_ops
        for norm, d in ((ops.rms_norm, 96), (ops.rms_norm_for_fp8, 256)):
            x, gain = kit.random(9, d + 128)[:, :d], kit.random(d)
            kit.assert_close(norm(x, gain, 1e-20), kit.reference.layer_ops.rms_norm(x, gain, 1e-20))
