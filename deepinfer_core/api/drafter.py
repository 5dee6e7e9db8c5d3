"""Speculation: a drafter guesses the next tokens, and the model checks them all in one step.

A draft is accepted when it is the very token that the model draws at its position. So nothing
here can change an output: a drafter and its policy decide only how fast it comes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from deepinfer_core.api.batch import Batch, StateSpec
from deepinfer_core.api.model import BuildContext, Hidden, Model
from deepinfer_core.api.weights import TensorSpec, Weights

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor


@dataclass(frozen=True)
class Drafting:
    """S sequences to draft for. Padding has row 0 and position 0, and may be anywhere."""

    token_ids: Tensor
    """[S] int64. Each sequence's newest token, which the model has drawn but not yet run."""
    rows: Tensor
    """[S] int64"""
    positions: Tensor
    """[S] int64. The position of the newest token."""
    history: Tensor
    """`Batch.history`, cut to a length that holds every sequence and its drafts."""
    state: Mapping[str, Tensor]

    choose: Callable[..., Tensor]
    """`choose(k, logits)` draws [S] drafts for `positions + 1 + k` from [S, vocabulary] float32
    logits, with the parameters and the noise that the model will draw with. They join `history`.
    `choose(k, logits, part)` does so for a slice of the sequences, whose logits take less room."""
    batch: Callable[[int, int], Batch]
    """`batch(offset, n)` has n tokens of each sequence, padding too, from `positions + offset` on.
    It may not reach past `Drafter.lookahead`."""


@dataclass(frozen=True)
class Drafts:
    """Each tensor is [S, max_drafts]."""

    token_ids: Tensor
    chances: Tensor
    """float32. That a draft and all before it are accepted. A step verifies the likeliest."""
    notes: Tensor | None = None
    """Anything that the policy wants to see again in the `Outcome`."""


@dataclass(frozen=True)
class Budgets:
    """How many drafts a step could verify."""

    sequences: int
    """How many decode."""
    sizes: Mapping[int, int]
    """For each number of drafts, rising from 0, the size to which the step's tokens round up."""


@dataclass(frozen=True)
class Outcome:
    """What came of a step. The arrays have a row for each sequence that was drafted for."""

    sequences: int
    size: int
    """See `Budgets`."""
    seconds: float | None
    """On the device, after drafting. None if the step also read a prompt or captured a graph."""
    drafting_seconds: float | None
    """Likewise, and None too if the drafter did not run."""

    chances: NDArray[np.float32]
    notes: NDArray[Any] | None
    judged: NDArray[np.int64]
    """How many leading drafts met the model's token. The first that was not verified can, too."""
    right: NDArray[np.int64]
    """How many of those were that token: all, or all but the last."""


class DraftPolicy:
    """Decides on the host how much a step speculates. This one verifies every draft."""

    def wants_drafts(self, budgets: Budgets) -> bool:
        """If not, the drafter does not run."""
        return True

    def budget(self, budgets: Budgets, chances: Tensor) -> int:
        """Pick one of the budgets. To read `chances` is to wait for the device."""
        return max(budgets.sizes)

    def learn(self, outcome: Outcome) -> None:
        """Called for each step that decoded, by which time the next may have been queued."""


class Drafter(ABC):
    """Its methods run inside captured graphs, and must not wait for the device."""

    max_drafts: int
    taps: tuple[int, ...] = ()
    """The layers whose inputs `observe` needs."""
    state: Mapping[str, StateSpec] = MappingProxyType({})
    """Allocated, shared by prefix and kept in snapshots with the model's, under other names."""
    policy: DraftPolicy = DraftPolicy()
    capturable: bool = True
    """As for a `Model`. If false, the engine uses no graphs."""
    captures_prompts: bool = False
    """`observe` needs no `Batch.chunks`, so a step that reads prompts can be a graph too."""

    @property
    def lookahead(self) -> int:
        """How many positions after the newest token `draft` may write paged state for."""
        return self.max_drafts

    def device_tensors(self) -> Sequence[Tensor]:
        """As for a `Model`, if it has weights apart from the model's."""
        return ()

    def observe(self, batch: Batch, hidden: Hidden) -> None:  # noqa: B027
        """Follow every step of the model, be it prefill or decode, drafted or not.

        Under context parallelism a batch may hold only this rank's pieces of a prompt. What is
        written through the attention backend then reaches the other ranks, and nothing else does.
        """

    @abstractmethod
    def draft(self, drafting: Drafting) -> Drafts: ...


@dataclass(frozen=True)
class DrafterContext:
    model: Model
    build: BuildContext
    """What the model was built with."""
    load_model: Callable[[str], Model]
    """Loads another model, by its Hub name or folder, on the same backends."""
    load_weights: Callable[[str, Mapping[str, TensorSpec]], Weights]
    """Opens the tensors of another checkpoint."""


@dataclass(frozen=True)
class DrafterSpec:
    """A drafter before any weights are loaded: the model must be built with room for its drafts."""

    max_drafts: int
    build: Callable[[DrafterContext], Drafter]
