from types import SimpleNamespace

import pytest
import torch

from deepinfer_core.api import Settings, Target

pytest.importorskip("triton")

from deepinfer_nvidia.plugin import deepinfer_attention, deepinfer_gemm


@pytest.mark.parametrize(
    ("capability", "objection"),
    [((8, 0), "Hopper"), ((9, 0), None), ((10, 0), None), ((12, 0), "shared memory")],
)
def test_the_kernels_are_offered_only_where_they_can_run(monkeypatch, capability, objection):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    platform = SimpleNamespace(device=torch.device("cuda", 0))
    [offer] = deepinfer_gemm(Target(Settings(), platform, torch.bfloat16, frozenset({"experts"})))
    assert objection in offer.unsupported if objection else offer.unsupported is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU's tests lift the restriction")
@pytest.mark.parametrize(
    ("hook", "feature"),
    [(deepinfer_gemm, "quantized_weights"), (deepinfer_attention, "sparse_attention")],
)
def test_kernels_with_known_faults_are_taken_only_by_name(monkeypatch, hook, feature):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    platform = SimpleNamespace(device=torch.device("cuda", 0))
    [faulty], [sound] = (
        hook(Target(Settings(), platform, torch.bfloat16, frozenset({name})))
        for name in (feature, "experts")
    )
    assert faulty.unsupported is None
    assert faulty.priority < 0 < sound.priority
