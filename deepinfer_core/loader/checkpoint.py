"""A model as the settings name it: its small files at once, its weights on demand."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deepinfer_core.api import Platform, Settings, StartupError, TensorSpec, Weights
from deepinfer_core.loader.capacity import check_capacity
from deepinfer_core.loader.files import read_json
from deepinfer_core.loader.folder import CONFIG, GENERATION_CONFIG, Folder
from deepinfer_core.loader.names import match
from deepinfer_core.loader.shards import Shards, mismatch, report

if TYPE_CHECKING:
    import torch

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Checkpoint:
    base: Folder
    """Holds config.json and the weights."""
    config: dict[str, Any]
    end_token_ids: frozenset[int]

    @classmethod
    def of(cls, settings: Settings) -> Checkpoint:
        return cls.open(settings.model)

    @classmethod
    def open(cls, model: str) -> Checkpoint:
        """Open a folder, or else fetch all but the weights of the Hub model of that name."""
        base = open_folder(model)
        if not base.has(CONFIG):
            raise StartupError(f"{model!r} has no config.json")
        config = read_json(base.path / CONFIG)
        generation = base.path / GENERATION_CONFIG
        end_token_ids = (
            _end_token_ids(config, base.path / CONFIG)
            | _end_token_ids(config.get("text_config"), base.path / CONFIG)
            | _end_token_ids(read_json(generation), generation)
        )
        return cls(base, config, end_token_ids)

    @property
    def folder(self) -> Path:
        return self.base.path

    @cached_property
    def shards(self) -> Shards:
        return Shards.find(self.base, self.config)

    def weights(
        self,
        specs: Mapping[str, TensorSpec],
        *,
        platform: Platform,
        dtype: torch.dtype,
        dummy: bool,
        held: Callable[[int], Sized] = range,
    ) -> Weights:
        """Check that the tensors would fit, download them, and check them against `specs`."""
        from deepinfer_core.loader.dummy import DummyWeights
        from deepinfer_core.loader.weights import StoredWeights

        files = [] if dummy else list(self.shards.files)
        if (index := None if dummy else self.shards.index) is not None:
            found = match(specs, index, bool)
            report(self.base.name, [f"tensor {name} is missing" for name in found.missing])
            files = sorted({index[name] for name in found.sources.values()})
        check_capacity(
            self.base.name,
            specs,
            platform=platform,
            float_bytes=dtype.itemsize,
            download=self.base.bytes_to_fetch(files),
            free_disk=shutil.disk_usage(self.folder).free,
            held=held,
        )
        if dummy:
            return DummyWeights(specs, platform.device, dtype)
        self.base.fetch(files)
        self.base.pin_all()
        tensors, faults = self.shards.read_headers(files)
        found = match(specs, tensors, bool)
        problems = [f"{file} {fault}" for file, fault in faults.items()]
        for name in found.missing:
            if (file := (index or {}).get(name, files[0])) not in faults:
                problems.append(f"tensor {name} in {file} is missing")
        stored = {name: tensors[source] for name, source in found.sources.items()}
        for name, tensor in stored.items():
            if wrong := mismatch(tensor, specs[name]):
                problems.append(f"tensor {name} in {tensor.file.path.name} {wrong}")
        report(self.base.name, problems)
        return StoredWeights(specs, stored, platform.device, dtype)

    def require_unchanged(self, *, weights: bool) -> None:
        self.base.require_unchanged(weights=weights)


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


def _end_token_ids(config: object, path: Path) -> frozenset[int]:
    ids = config.get("eos_token_id") if isinstance(config, dict) else None
    if ids is None:
        return frozenset()
    listed = ids if isinstance(ids, list) else [ids]
    if not all(type(token_id) is int and token_id >= 0 for token_id in listed):
        raise StartupError(f"{path}: eos_token_id must be a token id or a list of them")
    return frozenset(listed)
