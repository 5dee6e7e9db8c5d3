"""How the plugin is chosen, and the engine's features on its models."""

import json
import logging
from importlib.metadata import entry_points

import pytest
import torch
from safetensors.torch import load_file, save_file

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import Settings, StartupError
from deepinfer_core.layers import MLP, Linear, LMHead, RMSNorm, RoutedExperts
from deepinfer_transformers import trace
from deepinfer_transformers.architecture import TransformersArchitecture
from deepinfer_transformers.self_attention import UsualAttention
from tests.support import from_the_hub
from tests.support.checkpoints import write_checkpoint
from tests.transformers_models.sweep import SETTINGS, TOLERANCE, largest_error, load_oracle
from tests.transformers_models.tiny import save_tiny, tiny_config

PLAIN = SETTINGS | {"plugins": {}}
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return save_tiny(tiny_config("gpt2"), tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="module")
def olmoe(tmp_path_factory):
    return save_tiny(tiny_config("olmoe"), tmp_path_factory.mktemp("olmoe"))


def with_config(source, folder, **changes):
    config = json.loads((source / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_it_is_taken_only_without_a_native_family_and_says_so(gpt2, tiny_llama, caplog):
    caplog.set_level(logging.INFO, "deepinfer")
    LLM(tiny_llama, **PLAIN).close()
    assert "transformers" not in caplog.text
    with LLM(gpt2, **PLAIN) as llm:
        assert llm.engine.settings.batch_invariant is False
    assert "GPT2LMHeadModel runs from its definition in transformers" in caplog.text


def test_without_the_plugin_the_error_has_the_command(gpt2, monkeypatch):
    monkeypatch.setattr("deepinfer_core.registry.entry_points", _without_transformers)
    with pytest.raises(
        StartupError, match=r'GPT2LMHeadModel(.|\n)*pip install "\.\[transformers\]"'
    ):
        LLM(gpt2, **PLAIN)


def _without_transformers(**query):
    return [point for point in entry_points(**query) if point.name != "transformers"]


def test_our_layers_take_the_modules_places(olmoe):
    with LLM(olmoe, **PLAIN) as llm:
        model = llm.engine.architecture.layers
    assert {type(layer) for layer in model.layers.values()} == {
        *(Linear, LMHead, RMSNorm, RoutedExperts)
    }
    routers = {f"model.layers.{index}.mlp.gate.weight" for index in range(4)}
    assert set(model.parameters) == {"model.embed_tokens.weight", *routers}
    assert model.capturable


@pytest.mark.parametrize(
    "model_type, config, fused",
    [("olmo2", {}, 4), ("olmo2", {"hidden_act": "gelu"}, 0), ("helium", {"mlp_bias": True}, 0)],
)
def test_only_a_plain_swiglu_is_fused(model_type, config, fused):
    config = json.loads(tiny_config(model_type, **config).to_json_string())
    model = TransformersArchitecture(f"{model_type}ForCausalLM", config, Settings()).layers
    assert sum(isinstance(layer, MLP) for layer in model.layers.values()) == fused


@pytest.mark.parametrize(
    "model_type, config, fused",
    [
        ("qwen3", {}, 4),
        ("smollm3", {}, 3),  # One layer has no RoPE.
        ("olmo", {"clip_qkv": 8.0}, 0),
        ("helium", {}, 0),  # RoPE pairs neighbouring channels.
        ("ministral3", {}, 0),  # It scales the queries by their position.
    ],
)
def test_only_the_usual_attention_is_fused(model_type, config, fused):
    config = json.loads(tiny_config(model_type, **config).to_json_string())
    model = TransformersArchitecture(f"{model_type}ForCausalLM", config, Settings()).layers
    assert sum(isinstance(layer, UsualAttention) for layer in model.layers.values()) == fused


@pytest.mark.parametrize(
    "changes, settings, message",
    [
        ({"architectures": ["GPT2ForSequenceClassification"]}, {}, "is not GPT2LMHeadModel"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "is quantised"),
        ({"n_layer": 10**9}, {}, "n_layer = 1,000,000,000, and the limit"),
        ({}, {"quantization": "fp8"}, "native family for quantization"),
        ({}, {"kv_cache_dtype": "fp8"}, "native family for kv_cache_dtype"),
        ({}, {"batch_invariant": True}, "not batch-invariant"),
    ],
)
def test_refusals_need_no_weights(gpt2, tmp_path, changes, settings, message):
    with pytest.raises(StartupError, match=message):
        LLM(with_config(gpt2, tmp_path, **changes), **PLAIN | settings)


def test_a_checkpoint_s_own_code_is_never_run(gpt2, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "model.safetensors").symlink_to(gpt2 / "model.safetensors")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    LLM(with_config(gpt2, tmp_path, **own, attn_implementation="own/kernel"), **PLAIN).close()
    with pytest.raises(StartupError, match="own code is never run"):
        LLM(with_config(gpt2, tmp_path, **own, model_type="own"), **PLAIN)
    assert not (tmp_path / "ran").exists()


def test_a_body_that_was_saved_alone_loads_and_a_stray_tensor_does_not(gpt2, tmp_path):
    stored = load_file(gpt2 / "model.safetensors")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in stored.items()}
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}, tmp_path / "model.safetensors")
    with LLM(with_config(gpt2, tmp_path, architectures=["GPT2Model"]), **PLAIN) as llm:
        assert largest_error(llm, load_oracle(gpt2)) < TOLERANCE
    save_file(tensors | {"h.0.gate.weight": torch.ones(8)}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"h\.0\.gate\.weight"):
        LLM(tmp_path, **PLAIN)


def test_an_adapter_for_transposed_matrices(gpt2, tmp_path):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(
        target_modules=["c_proj", "c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    tuned = peft.get_peft_model(load_oracle(gpt2), lora).eval()
    tuned.save_pretrained(tmp_path)
    with LLM(gpt2, adapter=tmp_path, **PLAIN) as llm:
        assert largest_error(llm, tuned) < TOLERANCE


@pytest.mark.parametrize("name", ["gpt2", "olmoe"])
def test_sleep_and_new_weights(request, name):
    folder = request.getfixturevalue(name)
    trained = load_oracle(folder)
    for parameter in trained.parameters():
        parameter.data.mul_(1 + torch.randn_like(parameter) / 4)
    with LLM(folder, **PLAIN) as llm:
        [before] = llm.generate([5, 6, 7], GREEDY)
        llm.sleep()
        llm.wake_up()
        assert llm.generate([5, 6, 7], GREEDY)[0].outputs == before.outputs
        llm.update_weights(trained.state_dict().items())
        assert largest_error(llm, trained) < TOLERANCE


def drafting_with(folder, **settings):
    drafter = {"method": "draft_model", "model": str(folder), "schedule": "fixed"}
    enabled = ["spec", "transformers", "replaying"]
    return PLAIN | settings | {"plugins": {"enabled": enabled, "spec": drafter}}


def test_a_draft_model_s_limits_hold_for_the_engine(gpt2, tmp_path, install_plugin, monkeypatch):
    """It has 128 learnt positions, and here its code cannot be captured."""
    install_plugin("replaying", "tests.support.graphs")
    write_checkpoint(tmp_path, "LlamaForCausalLM", vocab_size=128, eos_token_id=1)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match="only 128 positions; set max_model_len"):
        LLM(tmp_path, **drafting_with(gpt2))
    monkeypatch.setattr(trace, "UPLOADS", {"embedding"})
    with LLM(tmp_path, **drafting_with(gpt2, max_model_len=128, accelerator="replaying")) as llm:
        llm.generate([[5, 6, 7]], GREEDY)
        assert llm.engine.settings.enforce_eager and llm.stats()["drafted_tokens"]


def test_dummy_weights_need_only_the_config(olmoe, tmp_path):
    with LLM(with_config(olmoe, tmp_path), load_format="dummy", **PLAIN) as llm:
        assert len(llm.generate([5, 6, 7], GREEDY)[0].outputs[0].token_ids) == 12


def test_steps_replay_as_graphs(tmp_path, install_plugin):
    install_plugin("replaying", "tests.support.graphs")
    save_tiny(tiny_config("qwen3", num_hidden_layers=2), tmp_path)
    with LLM(tmp_path, **SETTINGS) as llm:
        [eager] = llm.generate([5, 6, 7], GREEDY)
    with LLM(tmp_path, **SETTINGS | {"accelerator": "replaying"}) as llm:
        [replayed] = llm.generate([5, 6, 7], GREEDY)
        assert llm.stats()["graph_replays"] > 0
    expected = pytest.approx(eager.outputs[0].token_logprobs, abs=TOLERANCE)
    assert replayed.outputs[0].token_logprobs == expected


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["qwen3", "gpt2", "olmoe", "gemma2"])
def test_on_a_gpu_in_graphs(model_type, tmp_path):
    save_tiny(tiny_config(model_type), tmp_path)
    settings = PLAIN | {"accelerator": "nvidia", "dtype": "bfloat16"}
    prompts = [list(range(2, 2 + length)) for length in (3, 20, 70)]
    with LLM(tmp_path, **settings) as llm:
        results = llm.generate(prompts, GREEDY)
        assert llm.stats()["graph_replays"] > 0
    oracle, errors = load_oracle(tmp_path), []
    for prompt, result in zip(prompts, results, strict=True):
        [output] = result.outputs
        logits = oracle(torch.tensor([prompt + output.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        expected = logits.log_softmax(-1)[range(len(logits)), output.token_ids]
        errors += (expected - torch.tensor(output.token_logprobs)).abs().tolist()
    assert torch.tensor(errors).median() < 0.05


def test_trained_gpt2():
    name = from_the_hub("openai-community/gpt2")
    with LLM(name, **PLAIN) as llm:
        [result] = llm.generate("The capital of France is", GREEDY)
    [output], prompt = result.outputs, result.prompt_token_ids
    with torch.inference_mode():
        logits = load_oracle(name)(torch.tensor([prompt + output.token_ids[:-1]])).logits
    expected = logits[0, len(prompt) - 1 :].log_softmax(-1).max(-1)
    assert output.token_ids == expected.indices.tolist()
    assert output.token_logprobs == pytest.approx(expected.values.tolist(), abs=TOLERANCE)
