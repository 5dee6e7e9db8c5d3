"""What is derived from a model's layers, and what they ask of the backends."""

import json
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file, save_file

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import (
    Offer,
    Settings,
    StartupError,
    TensorSpec,
    Weight,
    WeightFormat,
    Work,
    hookimpl,
)
from deepinfer_core.layers import Matrix, Module, Parameter, ResidualStream
from deepinfer_core.reference import ReferenceLayerOps
from deepinfer_models.families import architecture
from tests.models.support import SMALL, answers, start_loaded
from tests.support.checkpoints import TINY, write_checkpoint


@dataclass(frozen=True)
class Int8(WeightFormat):
    """A byte for each value, and a scale for each row."""

    def tensors(self, name, shape):
        return {f"{name}.codes": TensorSpec(shape, "I8"), f"{name}.scale": TensorSpec(shape[:-1])}

    def load(self, names, weights, dtype):
        codes, scales = (weights.load(*(f"{n}.{p}" for n in names)) for p in ("codes", "scale"))
        return Weight((codes * scales[..., None]).to(dtype))

    def nbytes(self, rows, columns, element_bytes):
        return rows * (columns + element_bytes)


@hookimpl
def deepinfer_weight_format(config):
    skipped = tuple(config["quantization_config"].get("skipped", ()))
    yield Offer("int8", lambda: lambda name, kind: None if name.endswith(skipped) else Int8())


def quantize(folder, copy, skipped):
    """Write an Int8 copy of a checkpoint, and round the original to the same values."""
    tensors, packed = load_file(folder / "model.safetensors"), {}
    for key, values in tensors.items():
        name = key.removesuffix(".weight")
        if values.dim() == 1 or name.endswith((*skipped, "embed_tokens")):
            packed[key] = values
            continue
        scale = values.abs().amax(dim=-1) / 127
        codes = (values / scale[..., None]).round().to(torch.int8)
        packed |= {f"{name}.codes": codes, f"{name}.scale": scale}
        tensors[key] = codes * scale[..., None]
    copy.mkdir()
    save_file(packed, copy / "model.safetensors")
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "int8", "skipped": skipped}
    (copy / "config.json").write_text(json.dumps(config))
    return copy


@pytest.mark.parametrize("family", ["Qwen2", "Qwen3Moe", "GraniteMoe"])
def test_a_format_from_a_plugin_serves_every_family(family, tmp_path, install_plugin):
    plain = write_checkpoint(tmp_path, f"{family}ForCausalLM")
    packed = quantize(plain, tmp_path / "int8", ["o_proj"])
    with pytest.raises(StartupError, match="quantisation 'int8' is not supported"):
        LLM(packed)

    install_plugin("int8", "tests.models.test_layers")
    settings = SMALL | {"accelerator": "cpu"}
    with LLM(plain, **settings) as expected, LLM(packed, **settings) as llm:
        assert answers(llm) == answers(expected)
        ours, whole = (e.engine.architecture.cost(Work(1, 0, 1, 4)) for e in (llm, expected))
    assert ours.flops == whole.flops and ours.bytes < whole.bytes / 2


def test_matrices_that_are_joined_must_share_a_format():
    matrix = Matrix(8, {"q_proj": 8, "k_proj": 8})
    with pytest.raises(StartupError, match=r"q_proj and k_proj .* differ"):
        matrix.quantize(lambda name, kind: Int8() if name == "k_proj" else None)


def test_a_prefix_that_sequences_share_is_counted_once():
    cost = architecture("LlamaForCausalLM", TINY, Settings()).cost
    entries = TINY["num_hidden_layers"] * 2 * TINY["num_key_value_heads"] * TINY["head_dim"] * 2
    apart, together = cost(Work(8, 100, 1, 2)), cost(Work(8, 100, 1, 2, shared=60, prefixes=2))
    assert together.flops == apart.flops
    assert apart.bytes - together.bytes == 6 * 60 * entries

    apart, together = Work(8, 0, 100, 2), Work(8, 0, 100, 2, shared=60, prefixes=2)
    assert (together.rows, together.outputs) == (2 * 60 + 8 * 40, 8)
    assert together.attended == 2 * sum(range(1, 61)) + 8 * sum(range(61, 101))
    prefix = cost(Work(1, 0, 60, 2)).flops - cost(Work(1, 0, 0, 2)).flops  # Without its logits.
    assert cost(apart).flops - cost(together).flops == 6 * prefix


def test_additions_are_fused_with_norms_and_the_last_layer_runs_only_what_is_sampled(
    tiny_llama, monkeypatch
):
    rows, add_rms_norm = [], ReferenceLayerOps.add_rms_norm

    def counting(ops, x, *arguments, **options):
        rows.append(len(x))
        return add_rms_norm(ops, x, *arguments, **options)

    with LLM(tiny_llama, accelerator="cpu", backends={"layer_ops": "reference"}, **SMALL) as llm:
        monkeypatch.setattr(ReferenceLayerOps, "add_rms_norm", counting)
        llm.generate(list(range(9)), SamplingParams(max_tokens=1))
    assert rows == [9, 9, 1, 1]


def test_a_stream_that_is_read_holds_every_addition():
    stream = ResidualStream(torch.ones(1, 2), None, {})
    stream.add(torch.ones(1, 2), scale=2)
    stream.tap()
    stream.add(torch.ones(1, 2))
    assert stream.read().tolist() == [[4, 4]]
    assert [tapped.tolist() for tapped in stream.tapped] == [[[3, 3]]]


def test_a_deferred_module_is_listed_and_waits_and_a_shared_one_is_read_once(tiny_llama):
    root, later = Module(), Module()
    gain = Parameter("model.norm.weight", TINY["hidden_size"])
    later.gain, later.own = gain, Parameter("model.layers.0.input_layernorm.weight", 64)
    root.parts, later.deferred = {"gains": gain, "later": later}, True
    assert list(root.tensors()) == [*gain.names, *later.own.names]

    with start_loaded(tiny_llama, accelerator="cpu") as loaded:
        root.load(loaded.context)
        first = gain.data
        assert not hasattr(later.own, "data")
        later.load(loaded.context)
    assert gain.data is first and later.own.data.shape == (64,)
