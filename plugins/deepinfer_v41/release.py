"""Which release a checkpoint is. They differ in their maths, but not in config or tensor names."""

from __future__ import annotations

from collections.abc import Callable

from deepinfer_core.api import SettingsError
from deepinfer_v41.config import TextConfig

# By the SHA-256 of the shard with the embedding. It is small, and a derived checkpoint that has
# changed only some layers or experts still has it.
QUANTIZES_ATTENTION_OUTPUT = {
    "43616eebd88dd4f1f1b642772356fc160478d1d9d04edd240431e7d065d2eda7": True,  # -1017
    "4320066fc6958e5bc01d8c3feba79b7454b59f0f4b7299ab7145ed44bbf4ecec": False,  # September
}
RELEASED_EMBEDDING = (129_280, 5120)


def quantizes_attention_output(text: TextConfig, shard_hash: Callable[[str], str | None]) -> bool:
    if (text.vocab_size, text.hidden_size) != RELEASED_EMBEDDING:
        return True  # It descends from neither release, and follows the model's present definition.
    known = QUANTIZES_ATTENTION_OUTPUT.get(shard_hash("embed.weight") or "")
    if known is None:
        raise SettingsError(
            "these weights are not those of a known release of DeepSeek-V4.1, and the releases"
            " compute differently: set quantize_attention_output to true"
            " (--quantize-attention-output) if they derive from DeepSeek-V4.1-Flash-1017 or a"
            " later one, or to false (--no-quantize-attention-output) if from September's"
            " DeepSeek-V4.1-Flash"
        )
    return known
