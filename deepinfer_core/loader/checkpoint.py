"""A model's files, in a folder or on the Hub: the small ones at once, the weights on demand."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deepinfer_core.api import Platform, StartupError, TensorSpec, Weights
from deepinfer_core.loader.capacity import check_capacity, stored_bytes
from deepinfer_core.loader.files import read_json
from deepinfer_core.loader.shards import assign_shards, locate

if TYPE_CHECKING:
    import torch

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]
    end_token_ids: frozenset[int]
    hub_name: str | None
    """None for a folder of the user's."""

    @classmethod
    def open(cls, model: str) -> Checkpoint:
        """Open a folder, or else fetch all but the weights of the Hub model of that name."""
        folder, hub_name = _local_folder(model), None
        if folder is None:
            if not _HUB_NAME.fullmatch(model):
                raise StartupError(f"{model!r} is neither a folder nor a Hub name (owner/model)")
            from deepinfer_core.loader import hub  # Slow to import, and a folder has no need of it.

            folder, hub_name = hub.fetch_small_files(model), model
        if not (folder / "config.json").exists():
            raise StartupError(f"{model!r} has no config.json")
        config = read_json(folder / "config.json")
        generation = folder / "generation_config.json"
        end_token_ids = (
            _end_token_ids(config, folder / "config.json")
            | _end_token_ids(config.get("text_config"), folder / "config.json")
            | _end_token_ids(read_json(generation), generation)
        )
        return cls(folder, config, end_token_ids, hub_name)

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

        shards = {} if dummy else assign_shards(self.folder, specs)
        absent = [shard for shard in shards if self.hub_name and not (self.folder / shard).exists()]
        stored_as = self.config.get("dtype") or self.config.get("torch_dtype")
        check_capacity(
            self.hub_name or str(self.folder),
            specs,
            platform=platform,
            float_bytes=dtype.itemsize,
            download=stored_bytes(
                (specs[name] for shard in absent for name in shards[shard]),
                float_bytes=4 if stored_as == "float32" else 2,
            ),
            free_disk=shutil.disk_usage(self.folder).free,
            held=held,
        )
        if dummy:
            return DummyWeights(specs, platform.device, dtype)
        if self.hub_name and absent:
            from deepinfer_core.loader import hub

            hub.fetch_shards(self.hub_name, self.folder, absent)
        return StoredWeights(specs, locate(self.folder, shards, specs), platform.device, dtype)


def _local_folder(model: str) -> Path | None:
    try:
        path = Path(model).expanduser().absolute()
        if path.is_file():
            raise ValueError("it is a file; give the folder that holds config.json")
        return path if path.is_dir() else None
    except (OSError, RuntimeError, ValueError) as error:
        raise StartupError(f"cannot open {model!r}: {error}") from None


def _end_token_ids(config: object, path: Path) -> frozenset[int]:
    ids = config.get("eos_token_id") if isinstance(config, dict) else None
    if ids is None:
        return frozenset()
    listed = ids if isinstance(ids, list) else [ids]
    if not all(type(token_id) is int and token_id >= 0 for token_id in listed):
        raise StartupError(f"{path}: eos_token_id must be a token id or a list of them")
    return frozenset(listed)
