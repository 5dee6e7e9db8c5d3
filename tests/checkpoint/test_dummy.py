import pytest
import torch

from deepinfer_core.api import TensorSpec

SPECS = {
    "a.weight": TensorSpec((2100, 1024)),
    "b.weight": TensorSpec((64, 1024)),
    "norm.weight": TensorSpec((1024,)),
    "fp8.weight": TensorSpec((512, 512), "F8_E4M3"),
    "fp8.scale": TensorSpec((512, 1), "F8_E8M0"),
    "fp4.weight": TensorSpec((512, 256), "I8"),
    "fp4.scale": TensorSpec((512, 1), "F8_E8M0"),
    "table.weight": TensorSpec((20_000_000, 256), "F8_E4M3", on_host=True),
}


@pytest.fixture
def dummy(tmp_path, weights_of):
    (tmp_path / "config.json").write_text("{}")
    return lambda **options: weights_of(tmp_path, SPECS, dummy=True, **options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_values_depend_on_the_name_alone(dummy, device):
    b, a = map(dummy().load, ("b.weight", "a.weight"))
    joined = dummy(dtype=torch.bfloat16, device=device).load("a.weight", "b.weight")
    assert torch.equal(joined.float().cpu(), torch.cat([a, b]))
    assert len(torch.cat([a, b])[:, :8].unique(dim=0)) == len(joined)


def test_magnitudes_are_those_of_a_fresh_model(dummy):
    load = dummy().load
    fp8 = load("fp8.weight").view(torch.float8_e4m3fn).float()
    packed = load("fp4.weight").view(torch.uint8).long()
    fp4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[torch.cat([packed, packed >> 4], dim=1) & 7]
    for matrix in (
        load("a.weight"),
        fp8 * torch.exp2(load("fp8.scale") - 127.0),
        fp4 * torch.exp2(load("fp4.scale") - 127.0),
    ):
        assert matrix.square().mean().sqrt().item() == pytest.approx(0.02, rel=0.15)
    assert (load("norm.weight") - 1).abs().max() < 0.15


def test_a_huge_table_takes_little_memory(dummy):
    table = dummy().map("table.weight")
    assert table.shape == SPECS["table.weight"].shape
    assert table.untyped_storage().nbytes() < table.numel() / 100
    rows = table[[0, 19_999_999]].view(torch.float8_e4m3fn).float()
    assert rows.isfinite().all()
    assert not torch.equal(*rows)
