"""Fetching a checkpoint's files from the Hugging Face Hub into its cache."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from deepinfer_core.api import StartupError
from deepinfer_core.api.settings import DEFAULT_MODEL
from deepinfer_core.loader.capacity import SMALLEST_MODEL
from deepinfer_core.loader.shards import INDEX

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    INDEX,
]
_OUT_OF_REACH = "the Hub is out of reach (or HF_HUB_OFFLINE is set) and the files are not cached"


class _NoProgress(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def fetch_small_files(name: str) -> Path:
    """Return the folder of the model's latest revision, or of the cached one when offline."""
    try:
        return Path(snapshot_download(name, allow_patterns=_SMALL_FILES, tqdm_class=_NoProgress))
    except Exception as error:  # The client passes on its HTTP library's errors, which vary.
        message = f"cannot open {name!r}: there is no such folder, and {_explain(error)}"
        if name == DEFAULT_MODEL:
            message += (
                ". This is the default model, with 510 GB of weights;"
                f" choose another with --model, such as {SMALLEST_MODEL}"
            )
        raise StartupError(message) from None


def fetch_shards(name: str, folder: Path, shards: Sequence[str]) -> None:
    """Add shards to a folder from `fetch_small_files`, from the commit that it is named after."""
    patterns = [glob.escape(shard) for shard in shards]
    try:
        snapshot_download(name, revision=folder.name, allow_patterns=patterns)
        cause = _OUT_OF_REACH if constants.HF_HUB_OFFLINE else None  # It may return all the same.
    except Exception as error:
        cause = _explain(error)
    if cause:
        raise StartupError(f"cannot download {shards[0]} of {name!r}: {cause}")


def _explain(error: BaseException) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated: accept its terms on the Hub, then run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the Hub has no such model (if it is private, run `hf auth login`)"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the Hub answered with HTTP status {error.response.status_code}"
    if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            return _explain(error.__cause__)
        return _OUT_OF_REACH
    return f"the download failed: {' '.join(str(error).split()) or type(error).__name__}"
