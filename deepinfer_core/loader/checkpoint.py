"""A model as the settings name it: its small files at once, its weights on demand."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deepinfer_core.api import (
    KnownModel,
    Platform,
    Quantization,
    Settings,
    StartupError,
    TensorSpec,
    Weights,
)
from deepinfer_core.loader.adapter import Adapter
from deepinfer_core.loader.capacity import advice_on_default, check_capacity
from deepinfer_core.loader.files import read_json, read_text
from deepinfer_core.loader.folder import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    MODELOPT_CONFIG,
    TIKTOKEN,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Folder,
)
from deepinfer_core.loader.locate import Locator
from deepinfer_core.loader.overrides import apply_overrides, is_cut_off
from deepinfer_core.loader.quantized import where_stored
from deepinfer_core.loader.shards import ONLY_SHARD, Shards

if TYPE_CHECKING:
    import torch

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# A trainer changes these keys of config.json, and they have no bearing on a forward pass.
_FOR_TRAINING = re.compile(r"token_id|drop|initializer|loss|coef|cache|output_|checkpointing")


@dataclass(frozen=True)
class Checkpoint:
    base: Folder
    """Holds config.json and the weights."""
    adapter: Adapter | None
    tokenizer_folder: Folder
    config: dict[str, Any]
    overrides: Mapping[str, Any]
    """What `config` has in place of the values of config.json."""
    end_token_ids: frozenset[int]
    chat_template: str | None = None
    """The source of a template to use in place of the model's own."""
    known: Sequence[KnownModel] = ()
    """The models to suggest if this one does not fit."""

    @classmethod
    def of(cls, settings: Settings, known: Sequence[KnownModel] = ()) -> Checkpoint:
        try:
            checkpoint = cls.open(
                settings.model,
                revision=settings.revision,
                adapter=settings.adapter,
                overrides=settings.hf_overrides,
            )
        except StartupError as error:
            if "model" in settings.model_fields_set:
                raise
            raise StartupError(f"{error}. {advice_on_default(settings.model, known)}") from None
        checkpoint = replace(checkpoint, known=known)
        if settings.tokenizer and settings.tokenizer != settings.model:
            checkpoint = replace(checkpoint, tokenizer_folder=_open_tokenizer(settings.tokenizer))
        if settings.chat_template:
            checkpoint = replace(checkpoint, chat_template=_template(settings.chat_template))
        return checkpoint

    @classmethod
    def open(
        cls,
        model: str,
        *,
        revision: str | None = None,
        adapter: str | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> Checkpoint:
        """Open a folder, or else fetch all but the weights of the Hub model of that name."""
        base, lora = _base_and_adapter(open_folder(model, revision), adapter)
        if not base.has(CONFIG):
            raise StartupError(f"{base.name!r} has no config.json")
        saved = _saved_config(base)
        overrides = {**(lora.overrides(saved) if lora else {}), **(overrides or {})}
        config = apply_overrides(saved, overrides)
        generation = base.path / GENERATION_CONFIG
        end_token_ids = (
            _end_token_ids(config, base.path / CONFIG)
            | _end_token_ids(config.get("text_config"), base.path / CONFIG)
            | _end_token_ids(read_json(generation), generation)
        )
        # Training may have added tokens, or changed the chat template.
        tokenizer = base
        if lora and (lora.folder.has(TOKENIZER) or lora.folder.has(TOKENIZER_CONFIG)):
            tokenizer = lora.folder
        return cls(base, lora, tokenizer, config, overrides, end_token_ids)

    def successor(self, name: str) -> Checkpoint:
        """Open another checkpoint for its weights, which must be those of the same model."""
        other = Checkpoint.open(name, overrides=self.overrides)
        ours, theirs = _numbers(self.config), _numbers(other.config)
        for key in sorted(ours.keys() & theirs.keys()):
            if ours[key] != theirs[key]:
                raise StartupError(
                    f"{name} is another model: its {key} is {theirs[key]}, not {ours[key]}"
                )
        return other

    @property
    def folder(self) -> Path:
        return self.base.path

    @cached_property
    def shards(self) -> Shards:
        return Shards.find(self.base, self.config)

    def as_stored(self, quantization: Quantization) -> Quantization:
        """Correct what the config says is quantised by the tensors that are there."""
        try:
            stored = self.shards.tensor_names()
        except StartupError:  # `weights` raises it again.
            stored = ()
        return where_stored(quantization, stored) if stored else quantization

    def weights(
        self,
        specs: Mapping[str, TensorSpec],
        *,
        platform: Platform,
        dtype: torch.dtype,
        dummy: bool,
        replacing: bool = False,
        held: Callable[[int], Sized] = range,
        ignores: Callable[[str], bool] = lambda name: True,
    ) -> Weights:
        """Check that the tensors would fit, download them, and check them against `specs`.

        Any other tensor of the checkpoint is refused, unless `ignores` it. Weights that are
        `replacing` those of a loaded model need no room of their own.
        """
        from deepinfer_core.loader.dummy import DummyWeights
        from deepinfer_core.loader.weights import StoredWeights

        def check_room(files: list[str]) -> None:
            check_capacity(
                self.base.name,
                specs,
                platform=platform,
                float_bytes=dtype.itemsize,
                download=self.base.bytes_to_fetch(files),
                free_disk=shutil.disk_usage(self.folder).free,
                held=held,
                known=self.known,
            )

        if dummy:
            check_room([])
            return DummyWeights(specs, platform.device, dtype)
        replaced, updates = self.adapter.changes(specs) if self.adapter else ({}, {})
        locator = Locator(
            self.shards, specs, replaced, lambda n: ignores(n) or is_cut_off(n, self.overrides)
        )
        files = locator.needed_files()
        if not replacing:
            check_room(files)
        self.base.fetch(files)
        self.base.pin_all()
        return StoredWeights(specs, locator.locate(files), platform.device, dtype, updates)

    def shard_hash(self, tensor: str) -> str | None:
        """Return the SHA-256 of the file that the index gives for a tensor, after `weights`."""
        file = (self.shards.index or {}).get(tensor)
        return None if file is None else self.base.hashes([file])[0]

    def require_unchanged(self, *, weights: bool) -> None:
        adapters = [self.adapter.folder] if self.adapter else []
        for folder in {self.base, self.tokenizer_folder, *adapters}:
            folder.require_unchanged(weights=weights)


def open_folder(name: str, revision: str | None = None) -> Folder:
    """Open a folder, or else fetch the small files of the Hub repository of that name."""
    try:
        path = Path(name).expanduser().absolute()
        if path.is_file():
            raise ValueError("it is a file; give the folder that holds it")
        if path.is_dir():
            if revision is not None:
                raise ValueError("it is a folder, and only a model on the Hub has a revision")
            return Folder(path)
    except StartupError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise StartupError(f"cannot open {name!r}: {error}") from None
    if not _HUB_NAME.fullmatch(name):
        raise StartupError(f"{name!r} is neither a folder nor a Hub name (owner/model)")
    from deepinfer_core.loader.hub import HubFolder  # Slow to import.

    return HubFolder(name, revision)


def _saved_config(folder: Folder) -> dict[str, Any]:
    """Kimi K2.5 describes its quantisation only in its text model's config, and earlier versions
    of ModelOpt only in a file of its own. Those of LLM Compressor use another key."""
    config = read_json(folder.path / CONFIG)
    if config.get("compression_config") and not config.get("quantization_config"):
        config["quantization_config"] = config.pop("compression_config")
    text = config.get("text_config")
    if isinstance(text, dict) and text.get("quantization_config"):
        config["quantization_config"] = (
            config.get("quantization_config") or text["quantization_config"]
        )
    described = config.get("quantization_config")
    if not (isinstance(described, dict) and "quant_method" in described):
        beside = read_json(folder.path / MODELOPT_CONFIG).get("quantization")
        if isinstance(beside, dict) and beside.get("quant_algo"):
            config["quantization_config"] = {**beside, "quant_method": "modelopt"}
    return config


def _base_and_adapter(model: Folder, named: str | None) -> tuple[Folder, Adapter | None]:
    base, adapter = model, Adapter(model) if model.has(ADAPTER_CONFIG) else None
    # As for transformers, an adapter on the Hub belongs to the base that it names: weights beside
    # it have usually been merged with it already.
    has_weights = model.has(CONFIG) and (model.has(ONLY_SHARD) or model.has(INDEX))
    if adapter and not (model.is_local and has_weights):
        try:
            base = open_folder(*adapter.base_model())
        except StartupError as error:
            raise StartupError(
                f"{model.name} is an adapter whose base cannot be opened: {error}. Give the base as"
                " the model, and this as the adapter"
            ) from None
    if named is not None:
        given = Adapter(open_folder(named))
        if adapter and not given.folder.path.samefile(model.path):
            raise StartupError(f"{model.name} has an adapter already, so {named} cannot be added")
        adapter = adapter or given
    if adapter and base.has(ADAPTER_CONFIG) and not base.path.samefile(adapter.folder.path):
        raise StartupError(f"the base of {adapter.folder.name} has an adapter of its own")
    return base, adapter


def _numbers(config: Mapping[str, Any]) -> dict[str, float]:
    """Return a config's numbers and switches, with RoPE's wherever transformers has put them."""
    tables = [config.get(key) for key in ("text_config", "rope_scaling", "rope_parameters")]
    return {
        key: value
        for table in (config, *tables)
        if isinstance(table, dict)
        for key, value in table.items()
        if isinstance(value, int | float) and not _FOR_TRAINING.search(key)
    }


def _open_tokenizer(name: str) -> Folder:
    if not ((folder := open_folder(name)).has(TOKENIZER) or folder.has(TIKTOKEN)):
        raise StartupError(f"tokenizer: {name!r} has no {TOKENIZER}")
    return folder


def _template(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    source = read_text(Path(os.path.expanduser(setting)))  # noqa: PTH111
    if not source.strip():
        raise StartupError(f"chat_template: {setting} is empty")
    return source


def _end_token_ids(config: object, path: Path) -> frozenset[int]:
    ids = config.get("eos_token_id") if isinstance(config, dict) else None
    if ids is None:
        return frozenset()
    listed = ids if isinstance(ids, list) else [ids]
    if not all(type(token_id) is int and token_id >= 0 for token_id in listed):
        raise StartupError(f"{path}: eos_token_id must be a token id or a list of them")
    return frozenset(listed)
