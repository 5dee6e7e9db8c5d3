"""The libraries that turn a term into token masks. Each module here defines a `Library`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from deepinfer_structured.language import Term


class Cursor(Protocol):
    """A place in a compiled term. It knows nothing of end tokens."""

    def complete(self) -> bool: ...

    def fill_mask(self, mask: NDArray[np.int32]) -> None: ...

    def advance(self, token_id: int) -> bool: ...

    def rollback(self) -> None: ...


class Backend(Protocol):
    recursive: bool
    """Whether a rule may refer to itself."""

    def compile(self, term: Term) -> bytes:
        """Do the slow part, in a worker. The term has no dead ends, `Both` or `Not`."""

    def load(self, compiled: bytes) -> Callable[[], Cursor]: ...


def open_backend(module: str, spellings: list[bytes]) -> Backend:
    backend: Backend = importlib.import_module(module).Library(spellings)
    return backend
