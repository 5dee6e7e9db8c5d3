"""Constraints on the output: regular expressions, JSON schemas, grammars."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING

from deepinfer_core.api.errors import RequestError
from deepinfer_core.api.grammar import Grammar
from deepinfer_core.api.params import SamplingParams

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Vocabulary:
    size: int
    """The width of the logits."""
    spellings: Callable[[], list[bytes]]
    """Lists the bytes that each id adds to the text: none, for special and unused ids."""
    end_token_ids: frozenset[int]


class Matcher(ABC):
    """One output's place in a constraint."""

    @abstractmethod
    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        """Write which tokens may come next, as `Draws.masks` lays out a row.

        A `RequestError` fails this output's request alone.
        """

    @abstractmethod
    def advance(self, token_id: int) -> bool:
        """Move past a token, or stay and return False if it is not allowed, or is no token.

        A `RequestError` fails the request here too.
        """

    @abstractmethod
    def rollback(self, count: int) -> None:
        """Undo the last `count` advances."""


class Constraint(ABC):
    @abstractmethod
    def matcher(self, end_token_ids: Collection[int]) -> Matcher:
        """Start an output, in which the end tokens are allowed just where it is complete.

        An end token adds nothing to the text, whatever it spells. Only end tokens may follow one.
        """

    def for_request(self) -> Constraint:
        """Return what starts the outputs of one request, which may share a limit on their time."""
        return self


class ConstraintEngine(ABC):
    @abstractmethod
    def compile(self, params: SamplingParams) -> Future[Constraint]:
        """Return at once. The future fails with `RequestError` if the constraint is refused.

        It is cancelled once no request waits for it, and must then not be returned again.
        """

    def compile_calls(
        self, grammar: Grammar, markers: Mapping[str, int], params: SamplingParams
    ) -> Future[Constraint]:
        """Likewise, for an answer with tool calls. `params` has the constraint of any `Answer`.

        In the grammar's strings, each spelling of `markers` stands for that token alone. Those
        tokens are allowed nowhere else.
        """
        raise RequestError("the constraint engine cannot enforce tool calls")

    def close(self) -> None:  # noqa: B027
        """End any work in progress."""
