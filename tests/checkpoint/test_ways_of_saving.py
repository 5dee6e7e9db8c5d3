"""A folder that transformers loads gives its scores, or is refused with the true cause."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from deepinfer_core.api import StartupError
from tests.checkpoint import oracle
from tests.checkpoint.oracle import FAMILIES, assert_same_scores, edit_json, reload, start, tiny

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def save_tensors(tensors, model, folder):
    save_file({name: each.detach().clone() for name, each in tensors.items()}, folder / WEIGHTS)
    model.config.save_pretrained(folder)


def pretrained(model, folder):
    model.save_pretrained(folder)


def in_shards(model, folder):
    model.save_pretrained(folder, max_shard_size="30KB")
    assert (folder / INDEX).exists()


def as_in_memory(model, folder):
    model.save_pretrained(folder, save_original_format=False, max_shard_size="30KB")


def over_shards(model, folder):
    in_shards(tiny(model.config.model_type, seed=1), folder)
    model.save_pretrained(folder)
    assert (folder / INDEX).exists()


def over_shards_that_stay(model, folder):
    in_shards(tiny(model.config.model_type, seed=1), folder)
    state_dict(model, folder)


def under_another_name(model, folder):
    pretrained(tiny(model.config.model_type, seed=1), folder)
    save_model(model, folder / "best.safetensors")
    model.config.save_pretrained(folder)
    edit_json(folder / "config.json", transformers_weights="best.safetensors")


def state_dict(model, folder):
    save_tensors(model.state_dict(), model, folder)


def safetensors_helper(model, folder):
    """Of two tied tensors it keeps the head, where transformers keeps the embedding."""
    save_model(model, folder / WEIGHTS)
    model.config.save_pretrained(folder)


def with_buffers(model, folder):
    extra = dict(model.named_buffers()) | {"v_head.summary.weight": torch.ones(1, 32)}
    save_tensors(model.state_dict() | extra, model, folder)


def compiled(model, folder):
    tensors = torch.compile(model, backend="eager").state_dict()
    assert all(name.startswith("_orig_mod.") for name in tensors)
    save_tensors(tensors, model, folder)


def wrapped_for_training(model, folder):
    wrapped = copy.deepcopy(model)
    layers = wrapped.model.layers
    for index, layer in enumerate(layers):
        layers[index] = torch.compile(checkpoint_wrapper(layer), backend="eager")
    parameters = torch.nn.DataParallel(wrapped).cpu().named_parameters()
    save_tensors(dict(parameters), model, folder)


def sharded_by_fsdp(model, folder):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    sharded = copy.deepcopy(model)
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        fully_shard(sharded, mesh=init_device_mesh("cpu", (1,)))
        whole = get_model_state_dict(sharded, options=StateDictOptions(full_state_dict=True))
        save_tensors(whole, model, folder)
    finally:
        torch.distributed.destroy_process_group()
    edit_json(folder / "config.json", architectures=[type(sharded).__name__])
    assert "FSDP" in (folder / "config.json").read_text()


def without_the_prefix(model, folder):
    tensors = model.state_dict()
    save_tensors({name.removeprefix("model."): tensors[name] for name in tensors}, model, folder)


def without_architectures(model, folder):
    pretrained(model, folder)
    edit_json(folder / "config.json", "architectures")


def spelt_as_in_transformers_4(model, folder):
    pretrained(model, folder)
    theta = model.config.rope_parameters["rope_theta"]
    older = {"rope_theta": theta, "rope_scaling": None, "torch_dtype": "float32"}
    edit_json(folder / "config.json", "rope_parameters", "dtype", "layer_types", **older)


FOR_EVERY_FAMILY = [pretrained, state_dict, without_architectures, spelt_as_in_transformers_4]
OTHERS = [
    in_shards,
    as_in_memory,
    over_shards,
    over_shards_that_stay,
    under_another_name,
    safetensors_helper,
    with_buffers,
    compiled,
    wrapped_for_training,
    sharded_by_fsdp,
    without_the_prefix,
]


@pytest.mark.parametrize(
    ("family", "save"),
    [(family, save) for family in FAMILIES for save in FOR_EVERY_FAMILY]
    + [(family, save) for family in ("llama", "qwen3_moe", "granitemoe") for save in OTHERS],
)
def test_a_saved_model_gives_the_scores_that_it_gave(family, save, tmp_path):
    model = tiny(family, tie_word_embeddings=family in ("llama", "granitemoe"))
    save(model, tmp_path)
    assert_same_scores(tmp_path, model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_any_float_type(dtype, tmp_path):
    tiny("qwen3_moe").to(dtype).save_pretrained(tmp_path)
    assert_same_scores(tmp_path, reload(tmp_path))


def test_a_model_without_its_head_loads_if_the_head_is_tied(tmp_path):
    (model := tiny("qwen3", tie_word_embeddings=True)).model.save_pretrained(tmp_path)
    assert_same_scores(tmp_path, model)
    edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    with pytest.raises(StartupError, match=r"lm_head\.weight .*is missing"):
        start(tmp_path)


def test_a_saved_head_is_used_although_the_config_ties_it(tmp_path):
    (model := tiny()).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert torch.equal(reload(tmp_path).lm_head.weight, model.lm_head.weight)
    assert_same_scores(tmp_path, model)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {"type": "linear", "factor": 4}, "rope_theta": 500},
        {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 300}},
        {"rope_scaling": {}, "rope_parameters": {"rope_type": "default", "rope_theta": 300}},
        {"rope_parameters": None, "rope_theta": 300},
        {"hidden_act": "swish", "attention_dropout": 0.5, "pretraining_tp": 2},
        {"eos_token_id": [1, 2], "pad_token_id": None, "use_cache": False},
    ],
    ids=lambda changes: json.dumps(changes)[:50],
)
def test_an_edited_config_is_read_as_transformers_reads_it(changes, tmp_path):
    tiny(mlp_bias=True, attention_bias=True).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    assert_same_scores(tmp_path, reload(tmp_path))


def test_a_scale_of_null_is_the_usual_one_and_not_the_familys_default(tmp_path):
    tiny("granitemoe").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", attention_multiplier=None)
    assert_same_scores(tmp_path, reload(tmp_path))


def test_linear_rope_scaling_lengthens_the_context(tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
    tiny(rope_parameters=rope).save_pretrained(tmp_path)
    assert start(tmp_path).engine.settings.max_model_len == 4 * 64


@pytest.mark.parametrize("save", [pretrained, in_shards])
@pytest.mark.parametrize(
    ("saved", "claimed", "tensor"),
    [
        ({"mlp_bias": True}, {"mlp_bias": False}, "mlp.down_proj.bias, nor for 5 more"),
        ({"num_hidden_layers": 3}, {"num_hidden_layers": 2}, "model.layers.2."),
        ({"family": "qwen3"}, {"architectures": ["LlamaForCausalLM"], "model_type": None}, "_norm"),
    ],
)
def test_a_tensor_that_the_config_leaves_out_is_refused(save, saved, claimed, tensor, tmp_path):
    save(tiny(**saved), tmp_path)
    edit_json(tmp_path / "config.json", **claimed)
    with pytest.raises(StartupError, match=f"no place for tensor .*{tensor}"):
        start(tmp_path)


@pytest.mark.parametrize("name", ["lm_head.bias", "model.layers.0.mlp.up_proj.weight_scale"])
def test_a_tensor_that_no_config_key_announces_is_refused(name, tmp_path):
    tiny().save_pretrained(tmp_path)
    save_file(load_file(tmp_path / WEIGHTS) | {name: torch.ones(50)}, tmp_path / WEIGHTS)
    with pytest.raises(StartupError, match=f"no place for tensor {name}$"):
        start(tmp_path)


def test_parts_that_no_score_of_a_text_depends_on_are_passed_over(tmp_path):
    tiny().save_pretrained(tmp_path)
    parts = ["score", "value_head.summary", "mtp.fc", "model.mtp_layers.0", "model.mm_projector.0"]
    extra = {f"{part}.weight": torch.ones(2, 2) for part in parts}
    save_file(load_file(tmp_path / WEIGHTS) | extra, tmp_path / WEIGHTS)
    assert_same_scores(tmp_path, reload(tmp_path))


def test_shards_that_were_saved_over_a_single_file_are_not_passed_over(tmp_path):
    tiny(seed=1).save_pretrained(tmp_path)
    os.utime(tmp_path / WEIGHTS, (0, 0))
    in_shards(tiny(), tmp_path)
    with pytest.raises(StartupError, match="two sets of weights"):
        start(tmp_path)


def test_weights_under_another_name_are_pointed_out(tmp_path):
    (model := tiny()).save_pretrained(tmp_path, variant="fp32")
    with pytest.raises(StartupError, match=r"model\.fp32\.safetensors.*transformers_weights"):
        start(tmp_path)
    named = {"transformers_weights": "model.fp32.safetensors"}
    assert_same_scores(tmp_path, model, hf_overrides=named)


def test_an_adapter_for_single_experts_as_transformers_4_had_them(accelerator, tmp_path):
    (model := tiny("qwen3_moe", tie_word_embeddings=True)).save_pretrained(tmp_path)
    a, b, name = torch.randn(8, 32), torch.randn(24, 8) / 8, "model.layers.1.mlp.experts.2.up_proj"
    factors = {f"base_model.model.{name}.lora_{n}.weight": f for n, f in [("A", a), ("B", b)]}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    edit_json(tmp_path / "adapter_config.json", peft_type="LORA")
    before = oracle.their_scores(model)
    model.model.layers[1].mlp.experts.gate_up_proj.data[2, 24:] += b @ a
    assert (oracle.their_scores(model) - before).abs().max() > 0.01
    assert_same_scores(tmp_path, model, accelerator=accelerator)


IN_TRANSFORMERS_4 = """
import sys, torch, transformers
from pathlib import Path
from safetensors.torch import save_file
from tests.checkpoint.oracle import FAMILIES, their_scores, tiny
assert transformers.__version__.startswith("4.")
ropes = [None, {"type": "linear", "factor": 2.0}, {"rope_type": "yarn", "factor": 2.0}]
for family in FAMILIES:
    for number, rope in enumerate(ropes[: 1 if family in ("mistral", "mixtral") else 3]):
        folder = Path(sys.argv[1], f"{family}-{number}")
        options = {"rope_scaling": rope} if rope else {"tie_word_embeddings": True}
        model = tiny(family, rope_theta=700.0, head_dim=8, **options)
        model.save_pretrained(folder, max_shard_size="30KB" if number else "1GB")
        (folder / "scores").write_bytes(their_scores(model).numpy().tobytes())
"""


@pytest.mark.skipif(
    "TRANSFORMERS_4" not in os.environ,
    reason="TRANSFORMERS_4 names no folder from: pip install --target FOLDER 'transformers<5'",
)
def test_what_transformers_4_saves(tmp_path):
    path = os.pathsep.join([os.environ["TRANSFORMERS_4"], str(Path(__file__).parents[2])])
    command = [sys.executable, "-c", IN_TRANSFORMERS_4, tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
    folders = list(tmp_path.glob("*-[0-9]"))
    assert len(folders) == 20
    for folder in folders:
        theirs = torch.frombuffer(bytearray((folder / "scores").read_bytes()), dtype=torch.float32)
        error = (oracle.our_scores(folder).flatten() - theirs).abs().max()
        assert error < oracle.TOLERANCE, folder.name
