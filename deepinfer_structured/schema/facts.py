"""Simple facts about one value. A schema comes down to alternative cases, each a list of them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from deepinfer_core.api import RequestError
from deepinfer_structured.language import Term
from deepinfer_structured.schema.document import Demand

KINDS = ("null", "boolean", "number", "string", "array", "object")


@dataclass(frozen=True)
class Among:
    """The value is one of these JSON texts. Each is then put to a validator."""

    texts: tuple[str, ...]

    @staticmethod
    def of(values: Iterable[Any]) -> Among:
        return Among(tuple(map(json.dumps, values)))

    @property
    def values(self) -> list[Any]:
        return [json.loads(text) for text in self.texts]


@dataclass(frozen=True)
class Text:
    """A string's value, or another scalar's spelling, is in this set."""

    term: Term


@dataclass(frozen=True)
class Size:
    """Bounds on the number of characters, items or properties."""

    least: int = 0
    most: int | None = None


@dataclass(frozen=True)
class Items:
    """The items from index `start` up to `stop` meet a demand."""

    demand: Demand
    start: int
    stop: int | None = None


@dataclass(frozen=True)
class Tally:
    """So many of the items from index `start` on meet a demand."""

    demand: Demand
    size: Size
    start: int = 0


@dataclass(frozen=True)
class Key:
    name: str
    present: bool


@dataclass(frozen=True)
class Property:
    """If the object has this key, its value meets a demand."""

    name: str
    demand: Demand


@dataclass(frozen=True)
class Properties:
    """The values of all these keys meet a demand."""

    names: Term
    demand: Demand


@dataclass(frozen=True)
class Names:
    """Every key meets a demand."""

    demand: Demand


@dataclass(frozen=True)
class Evaluated:
    """What the `unevaluated` keywords skip: these keys, or so many items (None: all)."""

    names: Term
    items: int | None = 0


@dataclass(frozen=True)
class Unenforceable:
    """A keyword that refuses the schema, unless its case lists the values outright."""

    error: RequestError


Fact = (
    Among
    | Text
    | Size
    | Items
    | Tally
    | Key
    | Property
    | Properties
    | Names
    | Evaluated
    | Unenforceable
)
Case = tuple[Fact, ...]
Cases = Sequence[Case]

ALWAYS: Cases = [()]
NEVER: Cases = []

FactT = TypeVar("FactT", bound=Fact)


def every(kind: type[FactT], case: Case) -> list[FactT]:
    return [fact for fact in case if isinstance(fact, kind)]


def size_of(case: Case) -> Size:
    sizes = every(Size, case)
    return Size(
        max((size.least for size in sizes), default=0),
        min((size.most for size in sizes if size.most is not None), default=None),
    )


def kind_of(value: Any) -> str:
    kinds = {bool: "boolean", str: "string", list: "array", dict: "object", type(None): "null"}
    return kinds.get(type(value), "number")
