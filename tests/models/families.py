"""A tiny model of each native family, which transformers makes. `test_families.py` runs them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

from tests.support.checkpoints import END, VOCAB_SIZE, write_tokenizer

COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END,
}


@dataclass(frozen=True)
class Family:
    model_type: str
    config: dict
    """What differs from `COMMON`, which goes under `text_config` if there is one. The longest
    prompt has 150 tokens, so a window or an original RoPE length should be well below that."""
    variant: bool = False
    """Another entry has the same layers, so only the scores of this one are checked."""
    auto: str = "AutoModelForCausalLM"
    adjust: Callable = lambda model: None
    """Changes the random weights, where the usual ones would hide a part of the model."""

    def write(self, folder):
        """Save a checkpoint in several shards, and return transformers' model."""
        settings = COMMON | self.config
        if "text_config" in self.config:
            settings = self.config | {"text_config": COMMON | self.config["text_config"]}
        config = transformers.AutoConfig.for_model(self.model_type, **settings)
        torch.manual_seed(0)
        model = getattr(transformers, self.auto).from_config(config).eval().requires_grad_(False)
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                torch.nn.init.normal_(tensor, mean=float("norm" in key), std=0.15)
        self.adjust(model)
        model.save_pretrained(folder, max_shard_size="300KB")
        write_tokenizer(folder)
        return model


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
BIASED = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.7,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
HYBRID_EXPERTS = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32}
LINEAR_AT_BOTH_ENDS = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 96, "patch_size": 2, "num_position_embeddings": 4}


def remember_long(model):
    """With the usual weights, linear attention would forget within a few tokens."""
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):
            tensor.copy_(torch.linspace(-6, 0, len(tensor)))
        elif "norm" in key and "linear_attn" not in key:
            tensor -= 1  # These gains are stored less one.


def hybrid(model_type, config, **options):
    return Family(model_type, config, adjust=remember_long, **options)


def with_vision(model_type, text):
    config = {"text_config": text, "vision_config": QWEN_VISION}
    return hybrid(model_type, config, variant=True, auto="AutoModelForImageTextToText")


GROUPED = {
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
}
LATENT = GROUPED | {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
SHARPENED = YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}
UNUSUAL = {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
UNUSUAL |= {"attention_bias": True, "n_shared_experts": 2, "rms_norm_eps": 0.1}
GLM = GROUPED | {"head_dim": 32, "attention_bias": True}
MROPE = {"rope_type": "default", "mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5}
EYES = {"hidden_size": 16, "intermediate_size": 16}

LOCAL, GLOBAL = "sliding_attention", "full_attention"
# Two pages of the CPU lie behind the window of the longest prompt.
WINDOWED = {"num_hidden_layers": 3, "sliding_window": 100, "layer_types": [LOCAL, LOCAL, GLOBAL]}
GEMMA = WINDOWED | {"head_dim": 16, "final_logit_softcapping": 3.0}
GEMMA3 = GEMMA | {
    "query_pre_attn_scalar": 24,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
GEMMA3_VISION = {"text_config": GEMMA3 | {"final_logit_softcapping": None}, "vision_config": SIGLIP}
GEMMA4 = GEMMA | {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
PER_LAYER = {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB_SIZE}
SHARING = {"num_hidden_layers": 5, "layer_types": [LOCAL, LOCAL, GLOBAL, LOCAL, GLOBAL]}
SHARING |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "sliding_window": 100}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
GEMMA_EXPERTS |= {"moe_intermediate_size": 48}
GPT_OSS = {"head_dim": 16, "num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 2.0}
GPT_OSS |= {"sliding_window": 100, "rope_parameters": YARN | {"truncate": False}}


def near_one(model):
    """Gemma 4's factors, which would otherwise all but erase what they multiply."""
    for key, tensor in model.state_dict().items():
        tensor += key.endswith(("layer_scalar", "scale"))


def with_its_limit(model):
    """transformers 5.17 clamps gpt-oss's activations at 7, whatever the config says."""
    for layer in model.model.layers:
        layer.mlp.experts.limit = model.config.swiglu_limit


FAMILIES = {
    "deepseek_v3": Family("deepseek_v3", LATENT | {"rope_parameters": SHARPENED}),
    "deepseek_v3-unusual": Family("deepseek_v3", LATENT | UNUSUAL, variant=True),
    "deepseek_v3-kimi_k25": Family(
        "kimi_k25",
        {
            "text_config": LATENT | {"n_group": 1, "topk_group": 1},
            "vision_config": EYES | {"num_hidden_layers": 1, "num_attention_heads": 2},
            "projection_hidden_size": 16,
            "tie_word_embeddings": False,
        },
        variant=True,
        auto="AutoModelForImageTextToText",
    ),
    "glm4_moe": Family("glm4_moe", GLM | {"use_qk_norm": True}),
    "glm4_moe-vision": Family(
        "glm4v_moe",
        {
            "text_config": GLM | {"rope_parameters": MROPE},
            "vision_config": EYES | {"depth": 1, "num_heads": 2, "out_hidden_size": 96},
        },
        variant=True,
        auto="AutoModelForImageTextToText",
    ),
    "glm4_moe_lite": Family("glm4_moe_lite", LATENT | {"mlp_layer_types": ["sparse", "dense"]}),
    "llama": Family("llama", {"rope_parameters": LLAMA3_ROPE}),
    "llama-biased": Family("llama", BIASED | {"rope_parameters": LINEAR_ROPE}, variant=True),
    "qwen2": Family("qwen2", {"rope_parameters": YARN, "max_position_embeddings": 64}),
    "qwen3": Family("qwen3", {"head_dim": 32}),
    "qwen3-vision": Family(
        "qwen3_vl",
        {
            "text_config": {"head_dim": 16, "rope_parameters": {"mrope_section": [2, 3, 3]}},
            "vision_config": EYES | {"depth": 1, "num_heads": 2, "out_hidden_size": 96},
        },
        variant=True,
        auto="AutoModelForImageTextToText",
    ),
    "qwen3_moe": Family("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3_moe-sparse": Family("qwen3_moe", EXPERTS | {"decoder_sparse_step": 2}, variant=True),
    "qwen3_next": hybrid("qwen3_next", HYBRID_EXPERTS | {"mlp_only_layers": [1]}),
    "qwen3_5": hybrid("qwen3_5_text", HYBRID | LINEAR_AT_BOTH_ENDS | {"attention_bias": True}),
    "qwen3_5_moe": hybrid("qwen3_5_moe_text", HYBRID_EXPERTS, variant=True),
    "qwen3_5-vision": with_vision("qwen3_5", HYBRID | {"rope_parameters": dict(YARN)}),
    "qwen3_5_moe-vision": with_vision("qwen3_5_moe", HYBRID_EXPERTS),
    "qwen2-window": Family(
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1},
        variant=True,
    ),
    "mistral": Family("mistral", {"sliding_window": 126, "head_dim": 32}),
    "mixtral": Family("mixtral", {"num_local_experts": 5, "sliding_window": 256}),
    "gemma3": Family("gemma3_text", GEMMA3, variant=True),
    "gemma4": Family("gemma4_text", GEMMA4 | PER_LAYER | SHARING | GEMMA_EXPERTS, adjust=near_one),
    "gemma4_unified": Family(
        "gemma4_unified_text",
        GEMMA4 | {"attention_k_eq_v": False, "sliding_window": 7},
        variant=True,
        adjust=near_one,
    ),
    "gemma3-vision": Family(
        "gemma3", GEMMA3_VISION, variant=True, auto="AutoModelForImageTextToText"
    ),
    "gpt_oss": Family("gpt_oss", GPT_OSS, adjust=with_its_limit),
    "granite": Family("granite", GRANITE | {"mlp_bias": True}),
    "granitemoe": Family("granitemoe", GRANITE | {"num_local_experts": 5}),
}
