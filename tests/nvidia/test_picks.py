"""The lists of each expert's picks, and the tile that is chosen for them."""

from types import SimpleNamespace

import pytest
import torch

from deepinfer_core.api import MlpWeights, Settings, Target, Weight

pytest.importorskip("triton")

from deepinfer_nvidia import tiles
from deepinfer_nvidia.csrc import fp8_matmul
from deepinfer_nvidia.gemm import TritonGemm
from deepinfer_nvidia.kernels.experts import list_picks, sum_slots
from deepinfer_nvidia.v41 import tiles as v41_tiles


def test_blocks_share_out_each_list():
    """The conformance kit's small shapes list their picks in one block. A prefill needs several."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = torch.randint(-1, 3, (3000, 3), generator=torch.Generator().manual_seed(0))
    lists = list_picks(ids.int().to(device), experts=3)
    for expert, (picks, count) in enumerate(zip(lists.picks, lists.counts, strict=True)):
        assert sorted(picks[:count].tolist()) == (ids.flatten() == expert).nonzero()[:, 0].tolist()


def test_outputs_are_summed_wherever_their_rows_lie():
    device, generator = "cuda" if torch.cuda.is_available() else "cpu", torch.manual_seed(0)
    rows, shared = torch.randn(19, 40, generator=generator).to(device).split([15, 4])
    places = torch.randperm(15, generator=generator)[:12].view(4, 3).to(device)
    first, second, third = rows[places].unbind(1)
    assert torch.equal(sum_slots(rows, shared, places), first + second + third + shared)


@pytest.mark.parametrize("format", ["plain", "fp4"])
def test_a_tile_suits_the_picks_of_this_rank_not_the_room_for_all(format, monkeypatch):
    device, seen = "cuda" if torch.cuda.is_available() else "cpu", []

    def watch(module, name, picks_of):
        choose = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a: seen.append(picks_of(*a)) or choose(*a))

    watch(tiles, "for_experts", lambda picks, *_: picks)
    watch(v41_tiles, "for_product", lambda each, *_: 2 * each)
    watch(fp8_matmul, "choose_tiling", lambda _, shape, *__: shape.rows)

    def stack(rows, columns):
        if format == "plain":
            return Weight(torch.ones(2, rows, columns, dtype=torch.bfloat16, device=device))
        shapes = (2, rows, columns // 2), (2, rows, columns // 32)
        data, scales = (torch.full(s, 120, dtype=torch.uint8, device=device) for s in shapes)
        return Weight(data, format, scales)

    ranks, platform = SimpleNamespace(size=8), SimpleNamespace(device=torch.device(device))
    gemm = TritonGemm(Target(Settings(), platform, torch.bfloat16, frozenset(), ranks))
    experts = gemm.experts(MlpWeights(stack(64, 32), stack(32, 32)))
    ids = torch.full((16, 2), -1, dtype=torch.int32, device=device)
    ids[::8] = torch.tensor([0, 1])
    x, shares = torch.ones(16, 32, dtype=torch.bfloat16, device=device), torch.ones_like(ids)
    results = []
    for same_shapes, expected in ((False, 32), (True, 4)):
        ranks.same_shapes = same_shapes
        seen.clear()
        results.append(experts(x, ids, shares.float())[::8])
        assert set(seen) == {expected}
    assert torch.equal(*results)
