"""A model's identity: a digest of each part of it that can change an answer.

Batch outputs record these, so a change here stops every unfinished job from resuming.
"""

from __future__ import annotations

import copy
from collections.abc import Container, Mapping
from typing import Any

from deepinfer_core.api import Settings
from deepinfer_core.loader.checkpoint import Checkpoint
from deepinfer_core.loader.files import read_json
from deepinfer_core.loader.folder import (
    ADDED_TOKENS,
    CHAT_TEMPLATES,
    SPECIAL_TOKENS,
    TIKTOKEN,
    TOKENIZER,
    TOKENIZER_CONFIG,
)
from deepinfer_core.loader.hashes import digest

# These tell where, or by what, a file was saved.
_PROVENANCE = {
    "_name_or_path",
    "_commit_hash",
    "transformers_version",
    "name_or_path",
    "is_local",
    "local_files_only",
}


def identify_model(settings: Settings) -> dict[str, str]:
    """Return what `Engine.model_identity` would be now, without loading or downloading weights.

    The keys are weights, config, tokenizer, chat_template, generation_config and adapter.
    """
    return ModelIdentity(Checkpoint.of(settings), settings).parts()


class ModelIdentity:
    """The small files are read at once. The weights are hashed only if someone asks."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self._weights: Checkpoint | str = checkpoint
        self._dummy = settings.load_format == "dummy"
        self.quantized_on_load = (
            None if checkpoint.config.get("quantization_config") else settings.quantization
        )
        self._kv_cache_dtype = settings.kv_cache_dtype
        folder = checkpoint.tokenizer_folder
        files = folder.small_files
        options = _without(read_json(folder.path / TOKENIZER_CONFIG), _PROVENANCE)
        templates = [options.pop("chat_template", None), *map(files.get, CHAT_TEMPLATES)]
        older = [] if "added_tokens_decoder" in options else [files.get(ADDED_TOKENS)]
        tokens = files.get(TOKENIZER) or files.get(TIKTOKEN)
        self._small_parts = {
            "config": digest(_without(checkpoint.config, _PROVENANCE)),
            "tokenizer": digest([tokens, files.get(SPECIAL_TOKENS), options, *older]),
            "chat_template": digest(checkpoint.chat_template or templates),
            "generation_config": digest(sorted(checkpoint.end_token_ids)),
        }

    def with_weights(self, weights: Checkpoint | str) -> ModelIdentity:
        """Text stands for a trainer's tensors, which would take longer to hash than to load."""
        other = copy.copy(self)
        other._weights, other._dummy = weights, False
        return other

    def parts(self) -> dict[str, str]:
        parts = self._stored_parts()
        if self.quantized_on_load:
            parts["weights"] = digest([parts["weights"], self.quantized_on_load])
        if self._kv_cache_dtype != "auto":
            parts["config"] = digest([parts["config"], self._kv_cache_dtype])
        return parts

    def _stored_parts(self) -> dict[str, str]:
        if isinstance(source := self._weights, str):
            return {"weights": digest([source]), **self._small_parts, "adapter": digest(None)}
        weights = digest("dummy") if self._dummy else source.shards.content()
        adapter = source.adapter
        changes = adapter.content() if adapter else digest(None)
        return {"weights": weights, **self._small_parts, "adapter": changes}


def _without(values: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}
