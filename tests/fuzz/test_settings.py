"""A settings file starts an engine that works, or is refused in one line."""

import json
from pathlib import Path

from hypothesis import example, given

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import StartupError
from deepinfer_core.config import load_settings
from tests.support.fuzzing import damaged_bytes, damaged_data, fuzzed

# It has no key that starts ranks or names a host.
SETTINGS = {
    "accelerator": "cpu",
    "dtype": "float32",
    "batch_invariant": True,
    "enforce_eager": True,
    "swa_replay": "exact",
    "swa_replay_tokens": 140,
    "load_format": "safetensors",
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 32,
    "kv_cache_tokens": 128,
    "gpu_memory_utilization": 0.5,
    "enable_prefix_caching": True,
    "num_redundant_experts": 0,
    "eplb_interval": 0,
    "eplb_min_gain": 0.1,
    "rank_timeout": 9,
    "backends": {"gemm": "reference"},
    "plugins": {
        "enabled": ["spec", "kvstore", "structured"],
        "spec": {"method": "ngram", "max_draft_tokens": 2, "schedule": "fixed"},
        "structured": {"engine": "outlines", "compile_timeout": 9, "max_whitespace": 2},
        "kvstore": {
            "memory": {"max_gb": 0.1},
            "directory": {"path": "store", "max_gb": 0.1, "ttl_hours": 1},
        },
    },
}
FILE = Path("deepinfer.toml")


def toml(value, top=True):
    if isinstance(value, dict):
        pairs = [f"{toml(key)} = {toml(item, False)}" for key, item in value.items()]
        return "\n".join(pairs) if top else f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(toml(item, False) for item in value)}]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def refusal(run, data):
    FILE.write_bytes(data)
    try:
        run()
    except StartupError as error:
        return str(error)
    return None


def generate(model):
    with LLM(model) as llm:
        [result] = llm.generate([5], SamplingParams(max_tokens=3))
    assert result.outputs


def test_the_sample_works(tiny_llama):
    assert refusal(lambda: generate(tiny_llama), toml(SETTINGS).encode()) is None


@fuzzed(100)
@given(damaged_data(SETTINGS))
@example({"plugins": {"kvstore": {"memory": {"max_gb": 1e308}}}})
@example({"plugins": {"kvstore": {"directory": {"path": "\0"}}}})
def test_values(tiny_llama, settings):
    message = refusal(lambda: generate(tiny_llama), toml(settings).encode(errors="surrogatepass"))
    assert message is None or ("\n" not in message and "Error:" not in message), message


@fuzzed(100)
@given(damaged_bytes(toml(SETTINGS).encode()))
def test_bytes(data):
    message = refusal(lambda: load_settings(None, {}), data)
    assert message is None or (message.startswith(f"{FILE}: ") and "\n" not in message)
