"""The choice of each row's best ranks, against a stable sort."""

import pytest
import torch
from torch.nn.functional import pad

pytest.importorskip("triton")

from deepinfer_nvidia.v41 import choice, tiles

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def best(ranks, k):
    ranked = pad(ranks, (0, k)).sort(descending=True, stable=True)
    found = ranked.indices[:, :k].masked_fill(ranked.values[:, :k] == 0, 1 << 30).sort().values
    return found.masked_fill(found == 1 << 30, -1).int()


@pytest.mark.parametrize("span", [1024, 128], ids=["at_once", "in_parts"])
def test_ties_short_rows_and_the_newest_block(span, monkeypatch):
    monkeypatch.setattr(tiles, "for_choice", lambda *_: (span, 1))
    generator, lengths = torch.Generator().manual_seed(0), torch.tensor([296, 257, 7])
    ranks = torch.randint(1, 0xFFFF, (3, 296), generator=generator)
    ranks[1] = ranks[1] % 5 * 9000
    places = pad(lengths[:, None] - 1, (0, 7)).int()
    out = torch.empty(3, 21, dtype=torch.int32, device=DEVICE)
    rows = choice.Rows(places.to(DEVICE))
    choice.choose(ranks.to(DEVICE, torch.uint16), out, rows, force_newest=True)

    ranks[torch.arange(296) >= lengths[:, None]] = 0
    ranks[torch.arange(3), lengths - 1] = 0xFFFF
    assert torch.equal(out.cpu(), best(ranks, 21))
