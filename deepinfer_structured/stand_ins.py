"""Marker tokens in a grammar, for libraries that know tokens only by their bytes.

A special token spells nothing, and an ordinary one can be imitated by others. So the grammar has a
control character in each marker's place, which no JSON holds, and the two tokens trade places.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from deepinfer_core.api import RequestError
from deepinfer_structured.backends import Cursor

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_CANDIDATES = [bytes([code]) for code in (*range(1, 9), *range(14, 27))]


class StandIns:
    def __init__(self, spellings: list[bytes], markers: Mapping[str, int]) -> None:
        import numpy as np

        usable = (spelling for spelling in _CANDIDATES if spelling in spellings)
        chosen = dict(zip(markers, usable, strict=False))
        if len(chosen) < len(markers) or max(markers.values(), default=0) >= len(spellings):
            raise RequestError("the vocabulary lacks tokens that its tool calls need")
        self.characters = {marker: spelling.decode() for marker, spelling in chosen.items()}
        self.tokens = {markers[marker]: spellings.index(chosen[marker]) for marker in markers}
        """The stand-in of each marker token."""
        self.spellings = spellings.copy()
        """As the grammar sees them: nothing for a token that holds a stand-in's character."""
        reserved = re.compile(b"|".join(chosen.values()) or b"(?!)")
        hidden = [token_id for token_id, text in enumerate(spellings) if reserved.search(text)]
        for token_id in hidden:
            self.spellings[token_id] = b""
        for marker, token_id in markers.items():
            self.spellings[token_id] = chosen[marker]
        kept = np.ones(-(-len(spellings) // 32) * 32, dtype=bool)
        kept[[*hidden, *self.tokens]] = False
        self.kept: NDArray[np.int32] = np.packbits(kept, bitorder="little").view(np.int32)

    def wrap(self, start: Callable[[], Cursor]) -> Callable[[], Cursor]:
        return lambda: _Cursor(start(), self)


class _Cursor:
    def __init__(self, inner: Cursor, stand_ins: StandIns) -> None:
        self._inner, self._tokens, self._kept = inner, stand_ins.tokens, stand_ins.kept

    def complete(self) -> bool:
        return self._inner.complete()

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        self._inner.fill_mask(mask)
        words = mask.view("uint32")
        allowed = [
            marker for marker, other in self._tokens.items() if words[other // 32] >> other % 32 & 1
        ]
        mask &= self._kept
        for marker in allowed:
            words[marker // 32] |= 1 << marker % 32

    def advance(self, token_id: int) -> bool:
        return self._inner.advance(self._tokens.get(token_id, token_id))

    def rollback(self) -> None:
        self._inner.rollback()
