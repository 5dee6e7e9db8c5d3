"""One step's drafts, as the host knows them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from deepinfer_core.engine.sequence import Sequence


class Drafted(NamedTuple):
    """What the drafter made. Each array has a row for each decoding sequence."""

    token_ids: NDArray[np.int64]
    verified: NDArray[np.int64]
    """How many of a sequence's drafts the step runs."""
    chances: NDArray[np.float32]
    notes: NDArray[Any] | None = None


@dataclass
class Proposal:
    decodes: list[Sequence]
    rooms: list[int]
    max_drafts: int
    marks: list[object]
    """The device's clock before and after drafting, and at the end of a typical step."""
    graph_misses: int
    """`Graphs.misses` when the step began."""
    typical: bool = True
    """Other steps of its size take as long, so that the policy may go by its time."""
    count: int = 0
    """How many drafts the step verifies, of all sequences together."""
    size: int = 0
    """See `Budgets.sizes`."""
    download: Callable[[], list[Tensor]] | None = None
    """Waits for the fields of `Drafted`. None if the drafter did not run."""
    download_right: Callable[[], list[Tensor]] | None = None

    def drafted(self) -> Drafted:
        if self.download is None:
            nothing = np.zeros((len(self.decodes), self.max_drafts), np.int64)
            return Drafted(nothing, nothing[:, 0], nothing.astype(np.float32))
        return Drafted(*(tensor.numpy() for tensor in self.download()))

    def drafts(self) -> list[list[int]]:
        """Return the drafts that the step runs for each sequence."""
        token_ids, verified, *_ = self.drafted()
        rows = zip(token_ids.tolist(), verified.tolist(), strict=True)
        return [row[:count] for row, count in rows]


class Verdict(NamedTuple):
    stands: list[bool]
    """For each draw of the decoding sequences, whether all drafts before it were accepted."""
    unused: list[tuple[Sequence, int]]
    """How many of the positions that were set aside for its drafts a sequence did not reach."""
    drafted: int
    accepted: int
