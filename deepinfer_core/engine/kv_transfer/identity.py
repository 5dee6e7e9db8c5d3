"""What must be the same in two engines for one to use the other's state."""

from __future__ import annotations

import copy
from functools import cached_property
from importlib.metadata import version
from pathlib import Path, PurePath

import torch

from deepinfer_core.api import BuildContext, Model, Settings
from deepinfer_core.engine.peers import Peers
from deepinfer_core.loader.checkpoint import Checkpoint
from deepinfer_core.loader.folder import CONFIG, INDEX, TOKENIZER
from deepinfer_core.loader.hashes import digest
from deepinfer_core.loader.identity import ModelIdentity
from deepinfer_core.registry import Choice

_SHAPES_STATE = ("platform", "model", "attention", "gemm", "dispatch", "layer_ops", "drafter")
_NUMERICS = {"batch_invariant", "load_format"}


class Identity:
    """Only an engine that moves state pays for hashing its weights."""

    def __init__(
        self,
        chosen: list[Choice],
        checkpoints: list[Checkpoint],
        context: BuildContext,
        model: Model,
        peers: Peers,
    ) -> None:
        """`checkpoints` are the model's, and then any drafter's."""
        platform, settings = context.platform, context.settings
        choices = [choice for choice in chosen if choice.kind in _SHAPES_STATE]
        versions = [choice.plugin.version for choice in choices if choice.plugin]
        software = [platform.toolkit, torch.__version__, version("deepinfer"), *versions]
        build = [platform.description, *software]
        # Stored entries are named by these, so a change here loses every user's store.
        self._facts = [
            settings.model_dump(include=_NUMERICS) | settings.declared,
            [str(context.dtype), context.rollback, model.page_size],
            [_describe(choice, settings) for choice in choices],
            [(name, spec.shape, str(spec.dtype), spec.paged) for name, spec in model.state.items()],
            # Another chip or build rounds otherwise, which matters only where bits are promised.
            build if settings.batch_invariant else None,
        ]
        self._checkpoints = checkpoints
        for checkpoint in self._checkpoints:
            checkpoint.base.pin_all()
        self.model = ModelIdentity(checkpoints[0], settings)
        if self.model.quantized_on_load:
            self._facts.append({"quantization": self.model.quantized_on_load})
        if peers.size > 1:  # Each has the state of its own heads.
            self._facts.append({"tensor_parallel": [peers.rank, peers.size]})
        self._dummy = settings.load_format == "dummy"
        self._updated = False

    def with_weights(self, weights: Checkpoint | str) -> Identity:
        """Return the identity after an update. See `ModelIdentity.with_weights`."""
        other = copy.copy(self)
        vars(other).pop("digest", None)
        other.model, other._updated = self.model.with_weights(weights), True
        return other

    @cached_property
    def digest(self) -> str:
        if self._updated:
            drafters = [list(file_hashes(each).values()) for each in self._checkpoints[1:]]
            return digest([self._facts, self.model.parts(), drafters])
        hashes: dict[Path, str] = {}
        for checkpoint in self._checkpoints:
            hashes |= file_hashes(checkpoint)
        # Only where the files alone do not tell, so that all other entries keep their names.
        readings = [_reading(checkpoint, dummy=self._dummy) for checkpoint in self._checkpoints]
        return digest([self._facts, list(hashes.values()), *(readings if any(readings) else ())])


def file_hashes(checkpoint: Checkpoint) -> dict[Path, str]:
    """The tokenizer counts because a model may read it, as for the n-grams of Engram."""
    base = checkpoint.base
    hashes = {
        file: base.small_files[file] for file in (CONFIG, TOKENIZER) if file in base.small_files
    }
    hashes |= zip(base.pin_all(), base.hashes(base.pin_all()), strict=True)
    return {base.path / file: sha256 for file, sha256 in hashes.items()}


def _reading(checkpoint: Checkpoint, *, dummy: bool) -> dict[str, object]:
    """Return what else, besides the files' contents, has decided the state."""
    reading: dict[str, object] = {}
    if not dummy and _has_other_weights(checkpoint):
        reading["weights"] = checkpoint.shards.content()
    if checkpoint.adapter:
        reading["adapter"] = checkpoint.adapter.content()
    if checkpoint.overrides:
        reading["overrides"] = checkpoint.overrides
    config = checkpoint.config
    # Version 0.1 stored state for which it had read RoPE's parameters from the wrong key.
    beside_empty = config.get("rope_scaling") == {} and config.get("rope_parameters")
    if beside_empty or config.get("original_max_position_embeddings"):
        reading["rope"] = "as in transformers"
    return reading


def _has_other_weights(checkpoint: Checkpoint) -> bool:
    """Whether the same safetensors files could make another model, under another index."""
    if "transformers_weights" in checkpoint.config:
        return True
    if INDEX not in checkpoint.base.small_files:
        return False
    read = checkpoint.shards.files
    folders = {PurePath(file).parent for file in read}
    unread = [PurePath(file) for file in checkpoint.base.pin_all() if file not in read]
    # Files of that name hold the same weights for another library, under other tensor names.
    return any(
        file.parent in folders and not file.name.startswith("consolidated") for file in unread
    )


def _describe(choice: Choice, settings: Settings) -> list[object]:
    alias = choice.offer.stores_as if choice.offer and not settings.batch_invariant else None
    named: list[object] = [choice.kind, alias or choice.chosen]
    if choice.plugin is None:
        return named
    # A backend's options may change its bits. A drafter's change only its speed.
    table = None if choice.kind == "drafter" else settings.plugins.tables.get(choice.plugin.name)
    return [*named, table]
