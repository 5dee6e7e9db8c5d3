"""Products with plain weights, and the mixture of experts that dispatch makes of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from unittest import SkipTest

import torch
from torch import Tensor

from deepinfer_core.api import MlpWeights, Rewritable, StartupError, TensorGroup, Weight
from deepinfer_core.layers.share import Share
from deepinfer_core.testing.kit import Kit, Suite, shapes

# Backends change kernels and tiles with the number of rows.
ROW_COUNTS = (1, 3, 16, 17, 48, 100, 131, 256, 600, 2100)


def fewer_rows(rows: int) -> list[int]:
    return [count for count in ROW_COUNTS if count < rows]


def check_rows(kit: Kit, run: Callable[..., Tensor], expected: Tensor, *inputs: Tensor) -> None:
    """Each row must get its expected output, in the whole batch and in smaller ones."""
    fewer = fewer_rows(len(expected))
    for count in (len(expected), *fewer):
        kit.assert_close(run(*(tensor[:count] for tensor in inputs)), expected[:count])
    kit.assert_rowwise(run, inputs, fewer)


def _mlp_weights(kit: Kit, d: int, width: int, *stack: int) -> list[MlpWeights]:
    """Return two copies, since a backend may repack its own in place."""
    gate_up = kit.random(*stack, 2 * width, d, scale=d**-0.5)
    down = kit.random(*stack, d, width, scale=width**-0.5)
    return [MlpWeights(Weight(gate_up.clone()), Weight(down.clone())) for _ in range(2)]


def held_experts(weights: MlpWeights, experts: Sequence[int]) -> MlpWeights:
    """Return some of a stack's experts, for a dispatch that shares them among ranks."""
    if list(experts) == list(range(len(weights.down.data))):
        return weights
    return weights.map(lambda tensor: tensor[list(experts)])


def check_moving(kit: Kit, weights: MlpWeights, x: Tensor) -> None:
    """Three experts must give the same outputs after each has taken the next one's place."""
    try:
        experts = kit.backends.gemm.movable_experts(weights)
    except StartupError as error:
        raise SkipTest(str(error)) from None
    ids, factors = some_picks(kit, len(x))
    before = experts(x, ids, factors).clone()
    for tensor in experts.tensors:
        tensor.copy_(tensor.roll(1, dims=0))
    experts.refresh()
    kit.assert_close(experts(x, (ids + 1) % 3, factors), before)


def check_unnamed(kit: Kit, weights: MlpWeights, x: Tensor) -> None:
    """Picks of -1, which are other ranks', must leave those of three experts as they are."""
    experts = kit.backends.gemm.experts(weights)
    ids = torch.arange(2 * len(x), dtype=torch.int32, device=kit.device).view(-1, 2) % 3
    factors, named = kit.random(2, len(x), 2, dtype=torch.float32)
    named = named > 0
    some = experts(x, ids.masked_fill(~named, -1), factors)[named]
    kit.assert_close(some, experts(x, ids, factors)[named])
    assert experts(x, torch.full_like(ids, -1), factors).shape == (*ids.shape, x.shape[1])


def check_rewriting(
    make: Callable[[], Callable[..., Tensor]], *inputs: Tensor, required: bool
) -> None:
    """An operation that is given another's weights must give that one's bits.

    `make` draws new weights each time. Unless it is `required`, an operation may refuse them.
    """
    old, new = make(), make()
    before, expected = old(*inputs).clone(), new(*inputs).clone()
    assert not torch.equal(before, expected)
    if isinstance(old, Rewritable) and old.write(new):
        assert torch.equal(old(*inputs), expected), "its `tensors` leave out some weights"
    else:
        assert not required, "its weights cannot be written in place"


def some_picks(kit: Kit, rows: int) -> tuple[Tensor, Tensor]:
    """Return one of three experts for each row, and its weight."""
    ids = torch.arange(rows, dtype=torch.int32, device=kit.device)[:, None] % 3
    return ids, kit.random(rows, 1, dtype=torch.float32).sigmoid()


def uneven_picks(kit: Kit, rows: int, experts: int, k: int) -> Tensor:
    """Return k experts for each row. Every row takes expert 1, and none takes expert 2."""
    scores = kit.random(rows, experts, dtype=torch.float32)
    scores[:, 1], scores[:, 2] = 9, -9
    return scores.topk(k).indices.int().flip(1)


class GemmSuite(Suite):
    kinds = ("gemm", "dispatch")

    @shapes(
        small=[(35, 72, 96), (131, 51, 40)],
        real=[(4200, 6144, 4096), (4200, 4096, 14336), (300, 49155, 1024), (4200, 32, 1024)],
    )
    def test_linear(self, kit: Kit, shape: tuple[int, int, int]) -> None:
        rows, out, width = shape
        x, weight, bias = kit.random(rows, width), kit.random(out, width), kit.random(out)
        for options in ({}, {"bias": bias}, {"out_dtype": torch.float32}):
            ours = kit.backends.gemm.linear(Weight(weight.clone()), **options)
            expected = kit.reference.gemm.linear(Weight(weight), **options)(x)
            check_rows(kit, ours, expected, x)
            assert ours(x[:0]).shape == (0, out)

    @shapes(small=[(35, 64, 88)], real=[(4200, 4096, 14336), (700, 576, 1536)])
    def test_mlp(self, kit: Kit, shape: tuple[int, int, int]) -> None:
        rows, d, width = shape
        x, (weights, copy) = kit.random(rows, d), _mlp_weights(kit, d, width)
        ours, expected = kit.backends.gemm.mlp(weights), kit.reference.gemm.mlp(copy)(x)
        check_rows(kit, ours, expected, x)
        assert ours(x[:0]).shape == (0, d)

    @shapes(small=[(19, 72, 104)], real=[(700, 4096, 14336), (300, 1032, 2056)])
    def test_shares_of_an_mlp(self, kit: Kit, shape: tuple[int, int, int]) -> None:
        """Under tensor parallelism a rank has some rows of each matrix, which keep their bits."""
        rows, d, width = shape
        x, (weights, copy) = kit.random(rows, d), _mlp_weights(kit, d, width)
        group = TensorGroup(1, 4, torch.clone)
        inner, outer = (torch.tensor(Share(group, total).rows) for total in (width, d))
        gate_up, down = copy.gate_up.data[torch.cat([inner, width + inner])], copy.down.data[outer]
        try:
            first, second = kit.backends.gemm.mlp_halves(weights)
            activate, project = kit.backends.gemm.mlp_halves(
                MlpWeights(Weight(gate_up), Weight(down))
            )
        except StartupError as error:
            raise SkipTest(str(error)) from None
        activation, whole = first(x), kit.backends.gemm.mlp(copy)(x)
        for ours, expected in (
            (activate(x), activation[:, inner]),
            (project(activation), whole[:, outer]),
        ):
            kit.assert_close(ours, expected)
            assert not kit.target.invariant or torch.equal(ours, expected), "a share has other bits"
        assert torch.equal(second(activation), whole)

    def test_picks_that_name_no_expert(self, kit: Kit) -> None:
        check_unnamed(kit, _mlp_weights(kit, 64, 48, 3)[0], kit.random(9, 64))

    def test_weights_written_again(self, kit: Kit) -> None:
        gemm, x = kit.backends.gemm, kit.random(9, 128)
        check = partial(check_rewriting, required=self.rewrites)
        check(lambda: gemm.linear(Weight(kit.random(48, 128))), x)
        check(lambda: gemm.linear(Weight(kit.random(48, 128)), bias=kit.random(48)), x)
        check(lambda: gemm.mlp(_mlp_weights(kit, 128, 128)[0]), x)
        picks = some_picks(kit, len(x))
        check(lambda: gemm.experts(_mlp_weights(kit, 128, 128, 3)[0]), x, *picks)

    def test_experts_that_move(self, kit: Kit) -> None:
        check_moving(kit, _mlp_weights(kit, 64, 48, 3)[0], kit.random(9, 64))

    @shapes(
        small=[(35, 64, 48, 7, 3, True)],
        real=[(4200, 1024, 512, 32, 8, False), (700, 2048, 768, 128, 8, True)],
    )
    def test_mixture_of_experts(self, kit: Kit, shape: tuple[int, ...]) -> None:
        rows, d, width, experts, k, with_shared = shape
        weights, copy = _mlp_weights(kit, d, width, experts)
        ids = uneven_picks(kit, rows, experts, k)
        inputs = kit.random(rows, d), ids, kit.random(rows, k, dtype=torch.float32).sigmoid()

        shared = torch.neg if with_shared else None
        ours = kit.backends.dispatch.mixture(
            experts, partial(held_experts, weights), gemm=kit.backends.gemm, shared=shared
        )
        expected = kit.reference.dispatch.mixture(
            experts, lambda _: copy, gemm=kit.reference.gemm, shared=shared
        )(*inputs)
        check_rows(kit, ours, expected, *inputs)
        assert ours(*(tensor[:0] for tensor in inputs)).shape == (0, d)
