"""Writes the shapes of the benchmarks' models, for a machine that cannot reach the Hub.

    python -m tests.bench.shapes FOLDER

Each gets a folder with a config.json of its text model, to be run with `--load-format dummy`.
"""

import json
import sys
from pathlib import Path

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)


def shape(family, model_type, sizes, **more):
    names = {"architectures": [f"{family}ForCausalLM"], "model_type": model_type}
    return names | dict(zip(SIZES, sizes, strict=True)) | {"dtype": "bfloat16"} | more


SHAPES = {
    "qwen3.5-35b-a3b": shape(
        "Qwen3_5Moe",
        "qwen3_5_moe_text",
        (248_320, 2048, 512, 40, 16, 2, 256, 262_144),
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "gpt-oss-20b": shape(
        "GptOss",
        "gpt_oss",
        (201_088, 2880, 2880, 24, 64, 8, 64, 131_072),
        num_local_experts=32,
        num_experts_per_tok=4,
        sliding_window=128,
        quantization_config={"quant_method": "mxfp4"},
    ),
    "gemma-3-12b": shape(
        "Gemma3",
        "gemma3_text",
        (262_208, 3840, 15_360, 48, 16, 8, 256, 131_072),
        sliding_window=1024,
    ),
    "llama-3.1-70b": shape("Llama", "llama", (128_256, 8192, 28_672, 80, 64, 8, 128, 131_072)),
}

if __name__ == "__main__":
    for name, config in SHAPES.items():
        (folder := Path(sys.argv[1], name)).mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
