"""A multimodal checkpoint runs as its text model."""

import copy
import json

import pytest
import torch
import transformers

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import Settings, StartupError
from deepinfer_core.loader import names
from deepinfer_core.loader.overrides import apply_overrides
from deepinfer_models.families import architecture
from tests.models.families import COMMON
from tests.models.support import assert_agrees

MISTRAL3 = "Mistral3ForConditionalGeneration"
VISION = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}


def test_it_gives_the_scores_of_the_whole_model_and_takes_its_state_dict(tmp_path):
    text = COMMON | {"model_type": "mistral", "sliding_window": None, "head_dim": 16}
    vision = VISION | {"num_attention_heads": 2}
    config = transformers.Mistral3Config(
        text_config=text, vision_config=vision, image_token_index=199
    )
    torch.manual_seed(0)
    oracle = transformers.Mistral3ForConditionalGeneration(config).eval()
    oracle.save_pretrained(tmp_path)

    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, prompt_logprobs=0)
    with LLM(tmp_path, accelerator="cpu", max_num_seqs=2, kv_cache_tokens=64) as llm:
        assert_agrees(oracle, llm.generate([[5, 6, 7, 8]], params))
        for key, parameter in oracle.named_parameters():
            torch.nn.init.normal_(parameter, mean=float("norm" in key), std=0.15)
        llm.update_weights(oracle.state_dict())
        assert_agrees(oracle, llm.generate([[5, 6, 7, 8]], params))


@pytest.mark.parametrize(
    "overrides",
    [
        {"num_hidden_layers": 1, "model_type": "mistral3"},
        {"num_hidden_layers": 3, "text_config": {"num_hidden_layers": 1}},
    ],
)
def test_an_override_reaches_the_text_model(overrides):
    config = apply_overrides({"text_config": COMMON | {"model_type": "mistral"}}, overrides)
    tensors = architecture(MISTRAL3, config, Settings()).tensors()
    assert {name.split(".")[2] for name in tensors if ".layers." in name} == {"0"}


@pytest.mark.parametrize(
    ("stored", "plain"),
    [
        ("language_model.model.norm.weight", "model.norm.weight"),
        ("model.language_model.norm.weight", "model.norm.weight"),
        ("language_model.norm.weight", "model.norm.weight"),
        ("module.language_model.lm_head.weight", "lm_head.weight"),
    ],
)
def test_each_spelling_of_the_text_model(stored, plain):
    assert names.unwrap(stored) == plain


@pytest.mark.parametrize("body", ["model.", "model.language_model.", "language_model.model."])
def test_a_quantization_config_is_asked_in_its_own_spelling(body):
    config = {
        "text_config": COMMON | {"sliding_window": None},
        "quantization_config": {"ignore": [f"{body}layers.0.mlp"]},
    }
    asked = []
    architecture(MISTRAL3, config, Settings()).quantize(lambda: lambda name, _: asked.append(name))
    assert {f"{body}layers.0.mlp.up_proj", "lm_head"} <= set(asked)


def test_the_released_form_of_qwen2_5_vl(tmp_path):
    """Its keys are all at the top, and those that are left out have defaults of their own."""
    rope = {"type": "mrope", "mrope_section": [2, 3, 3]}
    vision = {"hidden_size": 16, "intermediate_size": 8, "depth": 1, "num_heads": 2}
    keys = COMMON | {"rope_scaling": rope, "vision_config": vision}
    torch.manual_seed(0)
    config = transformers.Qwen2_5_VLConfig(**copy.deepcopy(keys), initializer_range=0.15)
    oracle = transformers.Qwen2_5_VLForConditionalGeneration(config).eval()
    oracle.save_pretrained(tmp_path)
    keys |= {"architectures": config.architectures, "model_type": config.model_type}
    (tmp_path / "config.json").write_text(json.dumps(keys))

    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, prompt_logprobs=0)
    with LLM(tmp_path, accelerator="cpu", max_num_seqs=2, kv_cache_tokens=64) as llm:
        assert_agrees(oracle, llm.generate([list(range(5, 40))], params))


def test_a_text_model_may_have_kept_the_name_of_the_whole():
    text = COMMON | {"model_type": "mistral"}
    alone = architecture("MistralForCausalLM", text, Settings())
    assert architecture(MISTRAL3, text, Settings()).tensors() == alone.tensors()


def test_another_text_model_is_refused():
    with pytest.raises(StartupError, match="model_type is 'llama'"):
        architecture(MISTRAL3, {"text_config": COMMON | {"model_type": "llama"}}, Settings())
