"""The manual's tables of settings and of models. `python -m tests.doc_tables` writes them again."""

import json
import re
from importlib import import_module
from pathlib import Path

from deepinfer_core.api import Settings
from deepinfer_core.registry import settings_schema
from deepinfer_models.families import MODEL_TYPES, MULTIMODAL

DOCS = Path(__file__).parent.parent / "docs"
# Where the manual says more about a setting.
EXPLAINED = {
    "model": "models.md",
    "adapter": "models.md#adapters",
    "hf_overrides": "models.md#files",
    "accelerator": "hardware.md",
    "quantization": "quantization.md#quantising-on-load",
    "kv_cache_dtype": "quantization.md#an-fp8-kv-cache",
    "batch_invariant": "determinism.md",
    "logprobs_mode": "rl.md#log-probabilities",
    "max_model_len": "limits.md#length",
    "max_num_seqs": "#automatic-sizes",
    "max_num_batched_tokens": "#automatic-sizes",
    "kv_cache_tokens": "#automatic-sizes",
    "resident_experts_gb": "host-experts.md#how-memory-is-divided",
    "self_check": "hardware.md#checking-a-backend",
    "load_format": "models.md#files",
    "data_parallel_size": "many-devices.md",
    "tensor_parallel_size": "many-devices.md#tensor-parallelism",
    "context_parallel_size": "many-devices.md#context-parallelism",
    "num_redundant_experts": "many-devices.md#expert-parallelism",
    "rank_timeout": "many-devices.md#when-a-rank-fails",
    "swa_replay": "deepseek-v41.md#replay",
    "quantize_attention_output": "deepseek-v41.md#releases",
}


def settings():
    """A docstring that ends in `Default: ...` describes a default that start-up works out."""
    yield "Key", "Default", "Meaning"
    for key, field in settings_schema(Settings().plugins).model_fields.items():
        if key in ("plugins", "backends"):
            continue
        meaning, _, default = " ".join(field.description.split()).partition(" Default: ")
        if not default:
            literal = json.dumps(field.default).strip('"')
            default = "none" if field.default is None else f"`{literal}`"
        name = f"[`{key}`]({EXPLAINED[key]})" if key in EXPLAINED else f"`{key}`"
        yield name, default.removesuffix("."), meaning.removesuffix(".")


def models():
    """A family is described by its module's docstring, up to the first colon or stop."""
    yield "`architectures` in `config.json`", "Family"
    for name, model_type in MODEL_TYPES.items():
        names = [name, *(whole for whole, (_, text) in MULTIMODAL.items() if text == name)]
        module = import_module(f"deepinfer_models.{model_type.removesuffix('_text')}")
        summary = re.split(r": |\.\s|\.$", module.__doc__)[0]
        yield ", ".join(f"`{name}`" for name in names), summary


TABLES = {"configuration.md": settings, "models.md": models}


def current(page):
    """Return the page's text with its table made afresh. The table is found by its header."""
    cells = list(TABLES[page]())
    header, *rows = (f"| {' | '.join(row)} |\n" for row in cells)
    table = "".join([header, "|---" * len(cells[0]) + "|\n", *rows])
    text, found = re.subn(
        rf"{re.escape(header)}(\|.*\n)+", lambda _: table, (DOCS / page).read_text("utf-8")
    )
    assert found == 1, f"{page} needs one table that begins with {header}"
    return text


if __name__ == "__main__":
    for page in TABLES:
        (DOCS / page).write_text(current(page), "utf-8")
