import json

import pytest
import torch
from safetensors.torch import save_file

from deepinfer_core.api import Memory, Platform, TensorSpec
from deepinfer_core.loader.checkpoint import Checkpoint


class SizedPlatform(Platform):
    description = "the test device"

    def __init__(self, free, device):
        self.device, self._free = torch.device(device), free

    def memory(self):
        return Memory(total=self._free, free=self._free)


@pytest.fixture
def specs():
    return {
        "embed.weight": TensorSpec((16, 32)),
        "head.weight": TensorSpec((8, 32)),
        "attn.weight": TensorSpec((32, 32), "F8_E4M3"),
        "attn.scale": TensorSpec((1, 1), "F8_E8M0"),
        "expert.weight": TensorSpec((32, 16), "I8"),
        "expert.scale": TensorSpec((32, 1), "F8_E8M0"),
        "table.weight": TensorSpec((64, 8), "F8_E4M3", on_host=True),
        "gate.bias": TensorSpec((3,), "F32"),
    }


@pytest.fixture
def tensors(specs):
    generator = torch.Generator().manual_seed(0)
    types = {
        None: torch.bfloat16,
        "F32": torch.float32,
        "I8": torch.int8,
        "F8_E4M3": torch.float8_e4m3fn,
        "F8_E8M0": torch.float8_e8m0fnu,
    }
    return {
        name: (torch.rand(spec.shape, generator=generator) * 100).to(types[spec.dtype])
        for name, spec in (specs | {"unused": TensorSpec((5,))}).items()
    }


@pytest.fixture
def folder(tmp_path, tensors):
    """A quantised checkpoint in three shards: 0.safetensors, 1.safetensors and 2.safetensors."""
    folder = tmp_path / "model"
    folder.mkdir()
    weight_map = {name: f"{i // 3}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        held = {name: tensor for name, tensor in tensors.items() if weight_map[name] == shard}
        save_file(held, folder / shard, metadata={"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
def weights_of(specs):
    def open_(model, specs=specs, *, dtype=torch.float32, dummy=False, free=10**12, device="cpu"):
        platform = SizedPlatform(free, device)
        checkpoint = Checkpoint.open(str(model))
        return checkpoint.weights(specs, platform=platform, dtype=dtype, dummy=dummy)

    return open_
