"""Where a model's, an adapter's or a tokenizer's files lie."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from deepinfer_core.api import StartupError
from deepinfer_core.loader.files import read_bytes
from deepinfer_core.loader.hashes import PinnedFile

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
TIKTOKEN = "tiktoken.model"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
MODELOPT_CONFIG = "hf_quant_config.json"
CHAT_TEMPLATES = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
SMALL_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    ADAPTER_CONFIG,
    INDEX,
    TOKENIZER,
    TIKTOKEN,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    MODELOPT_CONFIG,
    *CHAT_TEMPLATES,
)


class Folder:
    """A folder of the user's, as it was when it was opened."""

    is_local = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(path)
        self.small_files = self._hash_small_files()
        """The SHA-256 of each of `SMALL_FILES` that is there."""
        self._pinned: dict[str, PinnedFile] = {}
        self._all: list[str] | None = None

    def files(self) -> list[str]:
        return sorted(path.name for path in self.path.iterdir())

    def has(self, file: str) -> bool:
        return (self.path / file).exists()

    def bytes_to_fetch(self, files: Iterable[str]) -> int:
        return 0

    def fetch(self, files: Iterable[str]) -> None:
        """Bring files to `path`, if they are not there yet."""

    def remote_tensor_names(self, file: str) -> Collection[str] | None:
        """Ask for the names in a safetensors file that is still to be fetched. None: it is here."""
        return None

    def pin(self, file: str) -> PinnedFile:
        """Return a large file as it was when it was first asked for."""
        if file not in self._pinned:
            self._pinned[file] = PinnedFile(self.path / file)
        return self._pinned[file]

    def pin_all(self) -> list[str]:
        """Pin every safetensors file, in subfolders too, and return those of the first call."""
        if self._all is None:
            paths = sorted(self.path.glob("**/*.safetensors"))
            self._all = [str(path.relative_to(self.path)) for path in paths]
            for file in self._all:
                self.pin(file)
        return self._all

    def hashes(self, files: Iterable[str]) -> list[str]:
        """Return the SHA-256 of large files."""
        with ThreadPoolExecutor() as readers:
            return list(readers.map(self._hash, files))

    def require_unchanged(self, *, weights: bool) -> None:
        """Call it at the end of start-up, throughout which the small files may have been read."""
        if changed := self._hash_small_files().items() ^ self.small_files.items():
            file, _ = min(changed)
            raise StartupError(f"{self.path / file} was changed during start-up: start again")
        for pinned in self._pinned.values():
            if weights and pinned.was_read:
                pinned.require_unchanged()

    def _hash(self, file: str) -> str:
        return self.pin(file).sha256

    def _hash_small_files(self) -> dict[str, str]:
        present = [file for file in SMALL_FILES if (self.path / file).exists()]
        return {file: hashlib.sha256(read_bytes(self.path / file)).hexdigest() for file in present}
