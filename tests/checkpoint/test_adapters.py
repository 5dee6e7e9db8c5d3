"""A LoRA adapter gives PEFT's scores. Any other kind is refused by name."""

import copy
import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from deepinfer_core.api import Settings, StartupError
from deepinfer_core.loader import identify_model, weights
from tests.checkpoint.oracle import (
    assert_same_scores,
    edit_json,
    our_scores,
    reload,
    start,
    their_scores,
    tiny,
)
from tests.support.checkpoints import write_tokenizer
from tests.support.fuzzing import damaged_data, fuzzed

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def base(tmp_path):
    tiny().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def train(base, folder, *, vocab_size=None, **options):
    """Save an adapter with random weights, and return PEFT's model."""
    model = reload(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"]} | options
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    before = their_scores(adapted)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 8
    assert (their_scores(adapted) - before).abs().max() > 0.05
    adapted.save_pretrained(folder)
    return adapted


TIED = {"tie_word_embeddings": True}
KINDS = {
    "all linear": ({}, {"target_modules": "all-linear"}),
    "rslora": ({}, {"use_rslora": True}),
    "patterns": (
        {},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\..*_proj": 20}},
    ),
    "some layers": ({}, {"layers_to_transform": [1], "init_lora_weights": "gaussian"}),
    "saved modules": ({}, {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
    "biases": ({"family": "qwen2"}, {"bias": "all"}),
    "embeddings": ({}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied, embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied, head": (TIED, {"target_modules": ["lm_head"]}),
    "tied, both as one": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied, saved embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "tied, saved head": (TIED, {"modules_to_save": ["lm_head"]}),
    "added tokens": ({}, {"vocab_size": 56}),
    "tied, added tokens": (TIED, {"vocab_size": 56, "modules_to_save": ["embed_tokens"]}),
    "qwen3 experts": ({"family": "qwen3_moe"}, {"target_modules": "all-linear"}),
    "mixtral experts": ({"family": "mixtral"}, {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "granite experts": (
        {"family": "granitemoe"},
        {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj", "router.weight"]},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_gives_pefts_scores(kind, accelerator, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_MERGE_ELEMENTS", 500)
    config, options = KINDS[kind]
    tiny(**config).save_pretrained(base := tmp_path / "base")
    adapted = train(base, tmp_path / "adapter", **options)
    assert_same_scores(tmp_path / "adapter", adapted, accelerator=accelerator)


def test_an_adapter_that_transformers_itself_saved(base, tmp_path):
    model = reload(base)
    model.add_adapter(peft.LoraConfig(init_lora_weights=False, modules_to_save=["lm_head"]))
    model.save_pretrained(tmp_path / "adapter")
    assert_same_scores(tmp_path / "adapter", model)


def test_a_mapped_tensor_is_merged_too(tmp_path, weights_of):
    """A rank takes its share of a stack of experts from the mapping."""
    config, options = KINDS["granite experts"]
    tiny(**config).save_pretrained(base := tmp_path / "base")
    merged = train(base, tmp_path / "adapter", **options).merge_and_unload()
    stored = weights_of(tmp_path / "adapter", start(base).engine.architecture.tensors())
    torch.testing.assert_close(
        stored.map("model.layers.1.block_sparse_moe.input_linear.weight"),
        merged.model.layers[1].block_sparse_moe.experts.gate_up_proj.data,
    )


def test_each_way_of_naming_an_adapter_is_one_model(base, tmp_path, hub):
    adapted = train(base, adapter := tmp_path / "adapter")
    together = shutil.copytree(
        adapter, shutil.copytree(base, tmp_path / "both"), dirs_exist_ok=True
    )
    hub.push("owner/base", base, "v1")
    edit_json(adapter / CONFIG, base_model_name_or_path="owner/base", revision="v1")
    merged = copy.deepcopy(adapted).merge_and_unload()
    merged.save_pretrained(adapter)  # On the Hub, weights beside an adapter are not its base.
    hub.push("owner/adapter", adapter)

    identities = []
    for model, named in [(together, None), (base, "owner/adapter"), ("owner/adapter", None)]:
        assert_same_scores(model, adapted, adapter=named)
        identities.append(identify_model(Settings(model=str(model), adapter=named)))
    assert identities == [identities[0]] * 3
    assert_same_scores(together, reload(together))


def test_an_adapter_is_part_of_both_identities(base, tmp_path):
    def identities(**settings):
        engine = start(base, **settings).engine
        return engine.model_identity["adapter"], engine.state_identity

    train(base, adapter := tmp_path / "adapter")
    seen = [identities(), identities(adapter=adapter)]
    edit_json(adapter / CONFIG, lora_dropout=0.3)
    assert identities(adapter=adapter) == seen[-1]
    edit_json(adapter / CONFIG, lora_alpha=7)
    seen.append(identities(adapter=adapter))
    train(base, adapter, lora_alpha=7)
    seen.append(identities(adapter=adapter))
    assert [len(set(each)) for each in zip(*seen, strict=True)] == [4, 4]


def test_the_tokenizer_beside_an_adapter_is_the_one_used(base, tmp_path):
    train(base, adapter := tmp_path / "adapter")
    write_tokenizer(adapter)
    assert list(start(base, adapter=adapter).engine.encode("!").token_ids) == [33]


def test_in_bfloat16_the_sum_is_rounded_once(base, tmp_path):
    tiny().bfloat16().save_pretrained(base)
    adapted = train(base, tmp_path / "adapter")
    adapted.double().merge_and_unload().bfloat16().save_pretrained(tmp_path / "merged")
    scores = [our_scores(tmp_path / name, dtype="bfloat16") for name in ("adapter", "merged")]
    assert torch.equal(*scores)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft_type": "IA3"}, "'IA3' is not supported"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"use_dora": True}, "use_dora is not supported"),
        ({"lora_bias": True}, "lora_bias is not supported"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices is not supported"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens is not supported"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication is not supported"),
        ({"a_later_invention": True}, "a_later_invention is not supported"),
        ({"init_lora_weights": "pissa"}, "'pissa' is not supported"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern"),
        ({"r": 8}, r"lora_A.weight has shape \[4, 40\], not \[8, 40\]"),
        ({"base_model_name_or_path": "/no/such/base"}, "base cannot be opened.*as the adapter"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(change, cause, base, tmp_path):
    train(base, adapter := tmp_path / "adapter")
    edit_json(adapter / CONFIG, **change)
    with pytest.raises(StartupError, match=cause):
        start(adapter)


def test_an_adapter_that_does_not_fit_is_refused(base, tmp_path):
    adapted = train(base, adapter := tmp_path / "adapter")
    tiny(num_hidden_layers=1).save_pretrained(tmp_path / "shallow")
    with pytest.raises(StartupError, match=r"no place for tensor model\.layers\.1\."):
        start(tmp_path / "shallow", adapter=adapter)

    tensors = load_file(adapter / WEIGHTS)
    for kept, cause in [("lora_A", "no place for tensor .*lora_A"), ("nothing", "holds no tensor")]:
        save_file({name: tensors[name] for name in tensors if kept in name}, adapter / WEIGHTS)
        with pytest.raises(StartupError, match=cause):
            start(adapter)

    adapted.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    with pytest.raises(StartupError, match="Pickled"):
        start(tmp_path / "pickled")

    save_file(adapted.state_dict(), base / "model.safetensors")
    with pytest.raises(StartupError, match="an adapter that was never merged"):
        start(base)


def test_two_adapters_are_refused(base, tmp_path):
    train(base, other := tmp_path / "other")
    train(base, base)
    with pytest.raises(StartupError, match="has an adapter already"):
        start(base, adapter=other)
    with pytest.raises(StartupError, match="has an adapter of its own"):
        start(other)


@pytest.fixture(scope="module")
def sound_adapter(tmp_path_factory):
    tiny().save_pretrained(folder := tmp_path_factory.mktemp("both"))
    train(folder, folder, rank_pattern={"q_proj": 2}, alpha_pattern={"down_proj": 3})
    config = json.loads((folder / CONFIG).read_text())
    return folder, {key: value for key, value in config.items() if value}


@fuzzed(40)
@given(st.data())
def test_a_damaged_config_works_or_is_refused(sound_adapter, data):
    folder, config = sound_adapter
    (folder / CONFIG).write_text(json.dumps(data.draw(damaged_data(config))))
    try:
        start(folder)
    except StartupError as error:
        assert "failed to start" not in str(error), "only a stray exception is reported so"
