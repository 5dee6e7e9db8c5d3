"""What must be the same in two engines for one to use the other's state."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import torch

from deepinfer_core.api import BuildContext, Model, Settings
from deepinfer_core.engine.startup.blueprint import Blueprint
from deepinfer_core.registry import Choice

_SHAPES_STATE = ("platform", "model", "attention", "gemm", "dispatch", "layer_ops", "drafter")
_NUMERICS = {"batch_invariant", "load_format"}
# The tokenizer counts because a model may read it, as for the n-grams of Engram.
_FILES = ("config.json", "tokenizer.json", "**/*.safetensors")


class Identity:
    """Only an engine that moves state pays for hashing its weights."""

    def __init__(self, blueprint: Blueprint, context: BuildContext, model: Model) -> None:
        platform, settings = context.platform, context.settings
        selection = blueprint.selection
        choices = [choice for choice in selection.choices if choice.kind in _SHAPES_STATE]
        versions = [choice.plugin.version for choice in choices if choice.plugin]
        build = [platform.description, torch.__version__, version("deepinfer"), *versions]
        # Stored entries are named by these, so a change here loses every user's store.
        self._facts = [
            settings.model_dump(include=_NUMERICS) | settings.declared,
            [str(context.dtype), context.rollback, model.page_size],
            [_describe(choice, settings) for choice in choices],
            [(name, spec.shape, str(spec.dtype), spec.paged) for name, spec in model.state.items()],
            # Another chip or build rounds otherwise, which matters only where bits are promised.
            build if settings.batch_invariant else None,
        ]
        self._stamps = {
            path: _stamp(path)
            for checkpoint in (blueprint.checkpoint, *selection.draft_checkpoints)
            for pattern in _FILES
            for path in sorted(checkpoint.folder.glob(pattern))
        }

    @cached_property
    def digest(self) -> str:
        with ThreadPoolExecutor() as readers:
            contents = list(readers.map(_content_hash, self._stamps, self._stamps.values()))
        text = json.dumps([self._facts, contents], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()


def _describe(choice: Choice, settings: Settings) -> list[object]:
    if choice.plugin is None:
        return [choice.kind, choice.chosen]
    # A backend's options may change its bits. A drafter's change only its speed.
    table = None if choice.kind == "drafter" else settings.plugins.tables.get(choice.plugin.name)
    return [choice.kind, choice.chosen, table]


def _stamp(path: Path) -> str | None:
    """Return what changes whenever a file does, even if its modification time is put back."""
    with suppress(OSError):
        status = path.stat()
        return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return None


def _content_hash(path: Path, stamp: str | None) -> str:
    blob = path.resolve()
    if blob.parent.name == "blobs" and len(blob.name) == 64:
        return blob.name  # The Hub's cache names a large file by its SHA-256.
    if stamp is None:
        return ""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    note = caches / "deepinfer" / "hashes" / hashlib.sha256(os.fsencode(stamp)).hexdigest()
    with suppress(OSError, ValueError):
        if len(known := note.read_text()) == 64:
            return known
    digest = None
    with suppress(OSError), path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if digest is None or _stamp(path) != stamp:
        return secrets.token_hex()  # This is no longer the file that was loaded.
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest
