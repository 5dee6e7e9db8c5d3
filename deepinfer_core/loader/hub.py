"""Fetching a repository's files from the Hugging Face Hub into its cache."""

from __future__ import annotations

import glob
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import tqdm

from deepinfer_core.api import StartupError
from deepinfer_core.loader import partial_files
from deepinfer_core.loader.files import read_json
from deepinfer_core.loader.folder import (
    ADDED_TOKENS,
    MODELOPT_CONFIG,
    SMALL_FILES,
    TOKENIZER_CONFIG,
    Folder,
)
from deepinfer_core.loader.hashes import PinnedFile
from deepinfer_core.loader.lock import exclusive

# Few models need the others, and without them their cached copies would count as incomplete.
_ALWAYS_FETCHED = [file for file in SMALL_FILES if file not in (ADDED_TOKENS, MODELOPT_CONFIG)]
_OUT_OF_REACH = "the Hub is out of reach (or HF_HUB_OFFLINE is set) and the files are not cached"


class HubFolder(Folder):
    """One commit of a repository. Its small files are here, and its weights come on demand."""

    is_local = False

    def __init__(self, name: str, revision: str | None) -> None:
        self._repository = _repository(name)
        self._ref = self._repository / "refs" / (revision or constants.DEFAULT_REVISION)
        self._download_lock = _lock(self._repository, "download")
        self._held_back = False
        self.name, self.path = name, self._open_snapshot(name, revision)
        self._listing = _listing(self.path)
        if "added_tokens_decoder" not in read_json(self.path / TOKENIZER_CONFIG):
            self._download(self._absent({ADDED_TOKENS} & self._listing.keys()))
        self._download(self._absent({MODELOPT_CONFIG} & self._listing.keys()))
        super().__init__(self.path)
        self.name = name

    def files(self) -> list[str]:
        """Empty if the cache was filled by a client that keeps no listing."""
        return sorted(self._listing)

    def has(self, file: str) -> bool:
        return file in self._listing or super().has(file)

    def bytes_to_fetch(self, files: Iterable[str]) -> int:
        if not (absent := self._absent(files)) or constants.HF_HUB_OFFLINE:
            return 0
        # The disk is judged without what another rank is fetching, or a killed one has left.
        with exclusive(self._download_lock):
            partial_files.remove_abandoned(self._repository / "blobs")
            entries = [self._listing[f] for f in self._absent(absent) if f in self._listing]
        return sum(entry["size"] for entry in entries if not self._in_shared_store(entry))

    def fetch(self, files: Iterable[str]) -> None:
        self._download(self._absent(files))
        if self._held_back:
            self._point_ref_at(self.path)

    def remote_tensor_names(self, file: str) -> Collection[str] | None:
        if not self._absent([file]):
            return None
        with suppress(Exception):  # The download will give the cause.
            read_header = HfApi().parse_safetensors_file_metadata
            return read_header(self.name, file, revision=self.path.name).tensors
        return ()

    def _hash(self, file: str) -> str:
        listed: str | None = self._listing.get(file, {}).get("lfs_sha256")
        return listed if listed and not (self.path / file).exists() else super()._hash(file)

    def _open_snapshot(self, name: str, revision: str | None) -> Path:
        with exclusive(_lock(self._repository, "refs")):
            earlier = None
            with suppress(OSError, ValueError):
                earlier = self._repository / "snapshots" / self._ref.read_text()
            snapshot = fetch_small_files(name, revision)
            # Offline, the ref says which commit to use. So it moves on only with the weights.
            if earlier and earlier.name != snapshot.name and any(earlier.glob("*.safetensors")):
                self._held_back = True
                self._point_ref_at(earlier)
        return snapshot

    def _point_ref_at(self, snapshot: Path) -> None:
        draft = self._ref.with_name(f"{self._ref.name}.{os.getpid()}")
        with suppress(OSError):
            draft.write_text(snapshot.name)
            draft.replace(self._ref)

    def _absent(self, files: Iterable[str]) -> list[str]:
        return _link_cached(self.path, self._listing, files)

    def _in_shared_store(self, entry: dict[str, Any]) -> bool:
        xet = entry.get("xet_hash")
        return bool(xet) and Path(self._repository.parent, "blobs", str(xet)[:2], str(xet)).exists()

    def _download(self, files: list[str]) -> None:
        if not files:
            return
        if constants.HF_HUB_OFFLINE:
            raise self._unavailable(files[0], _OUT_OF_REACH)
        lock, blobs = self._download_lock, self._repository / "blobs"
        with exclusive(lock):
            if not (files := self._absent(files)):  # Another rank was first.
                return
            partial_files.remove_abandoned(blobs)
            patterns = [glob.escape(file) for file in files]
            try:
                with partial_files.removed_if_killed(blobs, lock):
                    snapshot_download(self.name, revision=self.path.name, allow_patterns=patterns)
            except Exception as error:
                raise self._unavailable(files[0], _explain(error)) from None
            for file in files:
                # A cache without links does not name its files by their hashes.
                sha256 = self._listing.get(file, {}).get("lfs_sha256")
                if sha256 and not (self.path / file).is_symlink():
                    PinnedFile(self.path / file).remember(sha256)

    def _unavailable(self, file: str, cause: str) -> StartupError:
        return StartupError(f"cannot download {file} of {self.name!r}: {cause}")


class _NoProgress(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def fetch_small_files(name: str, revision: str | None = None) -> Path:
    """Return the folder of the revision's latest commit, or of the cached one when offline."""
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=_ALWAYS_FETCHED, tqdm_class=_NoProgress
            )
        )
    except Exception as error:  # The client passes on its HTTP library's errors, which vary.
        if isinstance(error, errors.IncompleteSnapshotError):
            listing = _listing(snapshot := Path(error.snapshot_path))
            if not _link_cached(snapshot, listing, listing.keys() & _ALWAYS_FETCHED):
                return snapshot
        if isinstance(error, errors.RevisionNotFoundError):
            raise StartupError(f"{name!r} has no revision {revision!r} on the Hub") from None
        message = f"cannot open {name!r}: there is no such folder, and {_explain(error)}"
        raise StartupError(message) from None


def _repository(name: str) -> Path:
    folder = repo_folder_name(repo_id=name, repo_type="model")
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / folder


def _lock(repository: Path, purpose: str) -> Path:
    return repository.parent / ".locks" / repository.name / f"deepinfer-{purpose}"


def _listing(snapshot: Path) -> dict[str, dict[str, Any]]:
    """Return the size and hashes of each file of a commit, which the client keeps in its cache.

    Its `get_cached_repo_tree` reads the same file, but leaves out the SHA-256 that names a blob.
    """
    with suppress(StartupError):
        tree = read_json(snapshot.parents[1] / "trees" / f"{snapshot.name}.json")
        if tree.get("format_version") == 1:
            return dict(tree["files"])
    return {}


def _link_cached(
    snapshot: Path, listing: dict[str, dict[str, Any]], files: Iterable[str]
) -> list[str]:
    """Give a snapshot the files that came with an earlier commit, and return the others."""
    absent = []
    for file in sorted(files):
        path, entry = snapshot / file, listing.get(file)
        if entry and not path.exists():
            blob = snapshot.parents[1] / "blobs" / (entry.get("lfs_sha256") or entry["blob_id"])
            if blob.exists():
                with suppress(OSError):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.symlink_to(os.path.relpath(blob, path.parent))
        if not path.exists():
            absent.append(file)
    return absent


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
