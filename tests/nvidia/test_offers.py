from types import SimpleNamespace

import pytest
import torch

from deepinfer_core.api import Settings, Target

pytest.importorskip("triton")

from deepinfer_nvidia.plugin import deepinfer_gemm


@pytest.mark.parametrize(
    ("capability", "objection"),
    [((8, 0), "Hopper"), ((9, 0), None), ((10, 0), None), ((12, 0), "shared memory")],
)
def test_the_kernels_are_offered_only_where_they_can_run(monkeypatch, capability, objection):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    platform = SimpleNamespace(device=torch.device("cuda", 0))
    [offer] = deepinfer_gemm(Target(Settings(), platform, torch.bfloat16, frozenset({"experts"})))
    assert objection in offer.unsupported if objection else offer.unsupported is None
