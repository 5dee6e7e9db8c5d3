import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from deepinfer_core.api import StartupError, TensorSpec
from deepinfer_core.loader import weights as weights_module
from deepinfer_core.loader.checkpoint import Checkpoint

INDEX = "model.safetensors.index.json"


def edit_index(folder, edit):
    index = json.loads((folder / INDEX).read_text())
    edit(index["weight_map"])
    (folder / INDEX).write_text(json.dumps(index))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_tensors_come_as_stored(folder, tensors, weights_of, monkeypatch, device, dtype, in_pieces):
    if in_pieces:
        monkeypatch.setattr(weights_module, "_STAGING_BYTES", 200)
        monkeypatch.setattr(weights_module, "_BYTES_PER_READ", 77)
    weights = weights_of(folder, dtype=dtype, device=device)

    def check(loaded, expected):
        torch.testing.assert_close(loaded, expected.to(device), rtol=0, atol=0)

    joined = torch.cat([tensors["head.weight"], tensors["embed.weight"]])
    check(weights.load("head.weight", "embed.weight"), joined.to(dtype))
    check(weights.load("head.weight", dtype=torch.float64), tensors["head.weight"].double())
    for name in ("expert.weight", "gate.bias"):
        check(weights.load(name), tensors[name])
    for name in ("attn.weight", "expert.scale"):
        check(weights.load(name), tensors[name].view(torch.uint8))


def test_a_mapped_tensor_is_backed_by_its_file(folder, tensors, weights_of):
    table = weights_of(folder).map("table.weight")
    stored = tensors["table.weight"].view(torch.uint8)
    assert torch.equal(table, stored)
    shard = folder / "2.safetensors"
    with shard.open("r+b") as file:
        file.seek(shard.read_bytes().index(stored.numpy().tobytes()))
        file.write(b"\xff")
    assert table[0, 0] == 0xFF != stored[0, 0]


def test_a_single_file_needs_no_index(folder, tensors, weights_of):
    (folder / INDEX).unlink()
    save_file(tensors, folder / "model.safetensors")
    assert torch.equal(weights_of(folder).load("gate.bias"), tensors["gate.bias"])


def test_every_fault_is_named_at_once(folder, weights_of):
    (folder / "0.safetensors").unlink()
    kept = load_file(folder / "1.safetensors")
    del kept["expert.scale"]
    save_file(kept, folder / "1.safetensors")
    os.truncate(folder / "2.safetensors", (folder / "2.safetensors").stat().st_size - 1)
    with pytest.raises(StartupError) as error:
        weights_of(folder)
    assert "0.safetensors is missing" in str(error.value)
    assert "tensor expert.scale in 1.safetensors is missing" in str(error.value)
    assert "2.safetensors is truncated" in str(error.value)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "is truncated"),
        (lambda data: data[:20], "is truncated"),
        (lambda data: b"version 1", "is a Git LFS pointer"),
        (lambda data: b"<html>not found</html>", "is not a safetensors file"),
        (lambda data: data.replace(b"{", b"[", 1), "has a damaged header"),
        (lambda data: data.replace(b'offsets":[0,', b'offsets":[1,'), "has a damaged header"),
    ],
)
def test_a_damaged_shard_is_named(folder, weights_of, damage, cause):
    shard = folder / "1.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(StartupError, match=f"1.safetensors {cause}"):
        weights_of(folder)


def test_a_shard_that_shrinks_after_the_check_is_noticed(folder, weights_of):
    weights = weights_of(folder)
    os.truncate(folder / "0.safetensors", 10)
    with pytest.raises(StartupError, match=r"0\.safetensors was truncated"):
        weights.load("embed.weight")


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ({"absent.scale": TensorSpec((1,))}, "tensor absent.scale is missing"),
        ({f"t{i}": TensorSpec((1,)) for i in range(50)}, "t2 is missing; and 47 more"),
        ({"head.weight": TensorSpec((32, 8))}, r"head.weight .* shape \[8, 32\], not \[32, 8\]"),
        ({"attn.weight": TensorSpec((32, 32))}, "attn.weight .* type F8_E4M3, not BF16"),
        ({"gate.bias": TensorSpec((3,), "BF16")}, "gate.bias .* type F32, not BF16"),
    ],
)
def test_a_tensor_that_differs_from_its_spec_is_named(folder, weights_of, wanted, cause):
    with pytest.raises(StartupError, match=cause):
        weights_of(folder, wanted)


def test_the_index_may_not_point_outside_the_folder(folder, weights_of):
    outside = folder.parent / "0.safetensors"
    outside.write_bytes((folder / "0.safetensors").read_bytes())
    for target in ("../0.safetensors", str(outside)):
        edit_index(folder, lambda names, target=target: names.update({"head.weight": target}))
        with pytest.raises(StartupError, match="outside its folder"):
            weights_of(folder)


def test_pickled_weights_are_refused(folder, weights_of):
    (folder / "pytorch_model.bin").touch()
    edit_index(folder, lambda names: names.update({"head.weight": "pytorch_model.bin"}))
    with pytest.raises(StartupError, match="not a safetensors file"):
        weights_of(folder)
    for path in (folder / INDEX, *folder.glob("*.safetensors")):
        path.unlink()
    with pytest.raises(StartupError, match=r"Pickled weights \(pytorch_model.bin\)"):
        weights_of(folder)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", INDEX])
@pytest.mark.parametrize("content", [b"{", b"[]", b"\xff", b'{"eos_token_id": "2"}'])
def test_a_malformed_file_is_named(folder, weights_of, name, content):
    (folder / name).write_bytes(content)
    with pytest.raises(StartupError, match=name):
        weights_of(folder)


def test_end_tokens_are_gathered_from_both_configs(folder):
    assert Checkpoint.open(str(folder)).end_token_ids == frozenset()
    (folder / "config.json").write_text('{"eos_token_id": 0, "text_config": {"eos_token_id": 1}}')
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 5]}')
    assert Checkpoint.open(str(folder)).end_token_ids == {0, 1, 5}


def test_a_wrong_path_is_explained(folder):
    for path, cause in [
        (folder / "typo", "neither a folder nor a Hub name"),
        ("./typo", "neither a folder nor a Hub name"),
        (folder / "config.json", "give the folder"),
        (folder.parent, "has no config.json"),
    ]:
        with pytest.raises(StartupError, match=cause):
            Checkpoint.open(str(path))


def test_memory_counts_dequantised_weights_and_leaves_out_mapped_ones(folder, weights_of):
    kept = 1 + 32 + 3 * 4
    for dtype, size in [
        (torch.bfloat16, 24 * 32 * 2 + 32 * 32 + 32 * 16 + kept),
        (torch.float32, 24 * 32 * 4 + 32 * 32 * 4 + 32 * 16 * 8 + kept),
    ]:
        weights_of(folder, dtype=dtype, free=size)
        with pytest.raises(StartupError, match="does not fit"):
            weights_of(folder, dtype=dtype, free=size - 1)
