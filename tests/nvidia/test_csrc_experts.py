"""The CUDA router and experts are right against float64, with the same bits in every batch."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import gelu, silu

from deepinfer_core.api import GELU, SWIGLU, MlpWeights, Settings, Target, Weight

pytest.importorskip("triton")

from deepinfer_nvidia import layer_ops
from deepinfer_nvidia.csrc.experts import HopperExperts
from deepinfer_nvidia.gemm import TritonGemm
from tests.nvidia.test_csrc import _on_hopper, noise, worst_error  # noqa: F401 (a fixture)

pytestmark = pytest.mark.gpu
PLATFORM = SimpleNamespace(device=torch.device("cuda"), host_link=None)
TARGET = Target(Settings(), PLATFORM, torch.bfloat16, frozenset())


@pytest.mark.parametrize(
    "shape", [(37, 640, 320, 4, False), (3, 128, 64, 1, False), (5, 1152, 1280, 2, True)], ids=str
)
def test_a_picks_output_is_right_and_the_same_in_every_batch(shape):
    count, width, inner, k, by_gelu = shape
    gate_up = noise(count, 2 * inner, width) / width**0.5
    down = noise(count, width, inner) / inner**0.5
    copies = Weight(gate_up.clone()), Weight(down.clone())
    stack = TritonGemm(TARGET).experts(MlpWeights(*copies, activation=GELU if by_gelu else SWIGLU))
    assert isinstance(stack.run, HopperExperts)
    # Experts get from no picks to several bands of tiles, and some picks name none.
    x, factors = noise(4000, width + 8)[:, :width], torch.rand(4000, k, device="cuda")
    ids = (torch.rand(4000, k, device="cuda") ** 3 * count).int() - 1
    ids[-32:] = 1
    whole = stack(x, ids, factors)

    for expert in range(count - 1):
        tokens, slots = (ids == expert).nonzero().T
        gate, up = (x[tokens].double() @ gate_up[expert].double().T).chunk(2, dim=1)
        gate = gelu(gate, approximate="tanh") if by_gelu else silu(gate)
        activation = gate * up * factors[tokens, slots, None]
        assert worst_error(whole[tokens, slots], activation @ down[expert].double().T) < 8e-3

    for rows in (1, 2, 3, 8, 16, 17, 32, 33, 70, 200, 257, 999):
        for part in (slice(rows), slice(-rows, None)):
            named, some = ids[part] >= 0, stack(x[part], ids[part], factors[part])
            assert torch.equal(some[named], whole[part][named]), part
    stack(x, torch.full_like(ids, -1), factors)
    assert torch.equal(stack(x, ids, factors)[ids >= 0], whole[ids >= 0])


@pytest.mark.parametrize(
    "shape", [(128, 2048, 8, True), (256, 2048, 10, False), (24, 2880, 4, True)], ids=str
)
def test_a_tokens_picks_are_right_and_the_same_in_every_batch(shape, monkeypatch):
    monkeypatch.delattr(layer_ops, "route")  # The product and the picks must be one launch.
    count, width, k, renormalize = shape
    x, weight = noise(5000, width + 8)[:, :width], noise(count, width) / width**0.5
    bias = noise(count) if count < 100 else None
    x[7], x[8] = 0, torch.nan
    router = TritonGemm(TARGET).linear(Weight(weight), bias=bias, out_dtype=torch.float32).run
    route = layer_ops.TritonLayerOps(TARGET).route_tokens
    ids, weights = route(x, router, k, renormalize=renormalize)
    assert len(set(ids[8].tolist())) == k and 0 <= ids.min() <= ids.max() < count
    assert bias is not None or ids[7].tolist() == list(range(k)), "ties go to the lowest index"

    logits = x.double() @ weight.double().T + (0 if bias is None else bias.double())
    chosen, real = logits.gather(1, ids.long()), torch.arange(len(x)) != 8
    assert (chosen - logits.topk(k).values)[real].abs().max() < 1e-5
    expected = chosen.softmax(1) if renormalize else logits.softmax(1).gather(1, ids.long())
    assert worst_error(weights[real], expected[real]) < 1e-5

    for rows in (1, 2, 8, 9, 17, 128, 129, 700):
        some = route(x[-rows:], router, k, renormalize=renormalize)
        assert torch.equal(some[0], ids[-rows:]) and torch.equal(some[1], weights[-rows:]), rows
