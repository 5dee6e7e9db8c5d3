"""The conformance kit's small shapes list their picks in one block. A prefill needs several."""

import pytest
import torch

pytest.importorskip("triton")

from deepinfer_nvidia.kernels.experts import list_picks


def test_blocks_share_out_each_list():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = torch.randint(-1, 3, (3000, 3), generator=torch.Generator().manual_seed(0))
    lists = list_picks(ids.int().to(device), experts=3)
    for expert, (picks, count) in enumerate(zip(lists.picks, lists.counts, strict=True)):
        assert sorted(picks[:count].tolist()) == (ids.flatten() == expert).nonzero()[:, 0].tolist()
