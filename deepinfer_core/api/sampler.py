"""From logits to tokens."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from deepinfer_core.api.errors import lacks

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SamplingTable:
    """The parameters of the running sequences, on the device, indexed by row."""

    stream: Tensor
    """int64. Names the sequence's noise: a hash of its seed and its index among the `n`."""
    prompt_length: Tensor
    """int64"""
    top_k: Tensor
    """int64, from 1 to the size of the vocabulary."""
    temperature: Tensor
    """float32, as are the next five. Either 0 or large enough to divide by."""
    top_p: Tensor
    min_p: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor
    repetition_penalty: Tensor

    bias_count: Tensor
    """int64. How many of the row's bias entries are in use. No two of them name one token."""
    bias_ids: Tensor
    """[rows, entries] int64"""
    bias_values: Tensor
    """[rows, entries] float32"""
    banned_until: Tensor
    """[rows, entries] int64. The entry's token cannot be drawn for a position before this one."""


class SamplingNeeds(NamedTuple):
    """Which stages any sequence of a step uses. A stage leaves the others' logits as they are."""

    penalties: bool = False
    bias: bool = False
    truncation: bool = False
    noise: bool = False


@dataclass(frozen=True)
class Draws:
    """D tokens to draw, one for each row of logits."""

    rows: Tensor
    """[D] int64"""
    positions: Tensor
    """[D] int64. The position that each token will take."""
    table: SamplingTable
    history: Tensor
    """[rows, positions] int32. Penalties count what stands before the position, drafts included,
    and pass over negative entries."""
    needs: SamplingNeeds
    masks: Tensor | None = None
    """[D, ceil(vocabulary / 32)] int32. Bit t % 32 of word t // 32 is set if token t is allowed."""


@dataclass(frozen=True)
class Scores:
    """Log-probabilities under the logits as the model gave them."""

    chosen: Tensor
    """[D] float32"""
    top_ids: Tensor
    """[D, k] int64, likeliest first. Ties go to the lowest id."""
    top: Tensor
    """[D, k] float32"""


class Sampler(ABC):
    """Holds no state, so there is none to roll back after a refused draft or a preemption."""

    @abstractmethod
    def draw(self, logits: Tensor, draws: Draws) -> Tensor:
        """Return [D] int64 token ids, always in range, leaving the float32 `logits` unchanged.

        The stages are: repetition, frequency and presence penalties; bias and bans; masks;
        temperature; top-k, top-p and min-p; and the largest logit after Gumbel noise is added.
        The noise is the function of stream, position and token id that the reference defines.
        """

    @abstractmethod
    def score(self, logits: Tensor, token_ids: Tensor, top_k: int) -> Scores: ...

    def draw_and_score(self, logits: Tensor, draws: Draws, top_k: int) -> tuple[Tensor, Scores]:
        """A backend may share a pass over the logits between the two, with unchanged bits."""
        token_ids = self.draw(logits, draws)
        return token_ids, self.score(logits, token_ids, top_k)

    def process(self, logits: Tensor, draws: Draws, token_ids: Tensor) -> Tensor:
        """Return the logits that `token_ids` were drawn from, before the noise.

        A greedy draw has no temperature or cut. Only a processed `logprobs_mode` needs this.
        """
        raise lacks(self, "processed logits")
