"""Models that are just wide enough for Hopper's CUDA kernels, to be run with dummy weights."""

import json
from contextlib import contextmanager
from unittest import mock

from tests.bench.shapes import shape
from tests.deepseek_v41.support import tiny_config
from tests.quant.writers import VARIANTS

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


def _qwen3(**more):
    """Its first layer is dense."""
    sizes = 512, 256, 512, 2, 4, 2, 128, 512
    return shape("Qwen3Moe", "qwen3_moe", sizes, **EXPERTS, mlp_only_layers=[0], **more)


def _v41():
    config = tiny_config()
    del config["vision_config"]
    config["text_config"] |= {
        "hidden_size": 256,
        "moe_intermediate_size": 128,
        "num_hidden_layers": 3,
        "num_attention_heads": 64,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "n_routed_experts": 16,
        "q_lora_rank": 256,
        "o_lora_rank": 128,
        "o_groups": 8,
        "sliding_window": 128,
        "compress_ratios": [0, 2, 1],
        "kv_source_layer_ids": [1, 2],
        "index_source_layer_ids": [1, 2],
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 64,
        "candidate_source_layer_id": 2,
        "candidate_topk_blocks": 16,
        "engram_layer_ids": [],
        "engram_num_embeddings": [],
        "num_nextn_predict_layers": 0,
        "dspark_target_layer_ids": [],
    }
    return config


# A config, and any settings of its own.
WIDE = {
    "wide qwen3": (_qwen3(), {}),
    "wide qwen3 in fp8": (_qwen3(), {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    "wide qwen3 in int4": (_qwen3(quantization_config=VARIANTS["awq"].config), {}),
    "wide qwen3.5": (
        shape(
            "Qwen3_5Moe",
            "qwen3_5_moe_text",
            (512, 256, 256, 2, 4, 2, 256, 512),
            **EXPERTS,
            shared_expert_intermediate_size=256,
            layer_types=["linear_attention", "full_attention"],
        ),
        {},
    ),
    "wide gpt-oss": (
        shape(
            "GptOss",
            "gpt_oss",
            (512, 256, 256, 2, 8, 2, 64, 512),
            num_local_experts=8,
            sliding_window=128,
            quantization_config={"quant_method": "mxfp4"},
        ),
        {},
    ),
    "wide deepseek-v41": (_v41(), {}),
}


def write_wide(folder, name):
    """Return the settings that run it."""
    config, settings = WIDE[name]
    (folder / "config.json").write_text(json.dumps(config))
    return {"model": folder, "load_format": "dummy"} | settings


@contextmanager
def idle_sources():
    """Give the set of CUDA sources, from which each is removed once it is launched."""
    from deepinfer_nvidia.csrc.driver import Module
    from deepinfer_nvidia.csrc.nvrtc import FOLDER

    idle, launch = {source.name for source in FOLDER.glob("*.cu")}, Module.launch

    def noting(module, *arguments, **options):
        idle.discard(module._compile.args[0])
        launch(module, *arguments, **options)

    with mock.patch.object(Module, "launch", noting):
        yield idle
