"""Layers that a checkpoint ships for guessing its own next tokens. See `Model.draft_stages`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from deepinfer_core.api.batch import Batch, StateSpec

if TYPE_CHECKING:
    from torch import Tensor


class DraftStages(ABC):
    """They guess a block of tokens in one pass. Neither method waits for the device."""

    block_size: int
    """The most drafts that one pass gives."""
    taps: tuple[int, ...]
    """The layers to name in every `Model.forward`."""
    state: Mapping[str, StateSpec]
    """To be allocated, and kept in snapshots, beside the model's own. The names do not clash."""

    @abstractmethod
    def observe(self, taps: tuple[Tensor, ...], batch: Batch) -> None:
        """Take in the `Hidden.taps` and `Hidden.tapped` of a step, be it prefill or decode.

        Every step must be observed, whether or not drafts follow. Refused drafts need no undoing.
        """

    @abstractmethod
    def draft(
        self,
        token_ids: Tensor,
        rows: Tensor,
        positions: Tensor,
        state: Mapping[str, Tensor],
        *,
        count: int,
        choose: Callable[..., Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Return `count` drafts for each of S sequences, and their confidences. It writes nothing.

        The first three are [S] int64: each sequence's newest token, which the model has drawn but
        not yet run, its row, and that token's position. Padding has row 0 and position 0.

        `choose` is as `Drafting.choose`, and is given a `part` only for hundreds of sequences. Its
        logits depend on the drafts before. A confidence is the float32 logit of the chance that a
        draft is accepted if those before it were. Both results are [S, count].
        """
