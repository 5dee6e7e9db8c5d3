"""A schema's text: checked, addressed by JSON pointers, with its references resolved."""

from __future__ import annotations

import json
import math
from collections import Counter
from typing import Any, NamedTuple
from urllib.parse import quote

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from deepinfer_core.api import RequestError
from deepinfer_structured.schema.dialects import pointer, standardise

MAX_NESTING = 128

_ROOT = "urn:deepinfer:schema"


class Demand(NamedTuple):
    """That a value meets the subschema at `path`, or that it does not."""

    path: str
    holds: bool = True

    def __invert__(self) -> Demand:
        return Demand(self.path, not self.holds)

    def at(self, *steps: str | int) -> Demand:
        """Return the demand to meet a subschema of this one."""
        return Demand(pointer(self.path, *steps))

    def refusal(self, keyword: str, reason: object) -> RequestError:
        return RequestError(f"{keyword} at {self.at(keyword).path} cannot be enforced: {reason}")


ROOT = Demand("#")


class Document:
    def __init__(self, text: str) -> None:
        try:
            root = json.loads(text)
        except ValueError as error:
            raise RequestError(f"not valid JSON: {error}") from None
        standardise(root)
        self._values: dict[str, Any] = {}
        self._places: dict[int, Demand] = {}
        self._dynamic_anchors: Counter[str] = Counter()
        self._index(root, ROOT, 0)
        self._checked: set[str] = set()
        self._check(ROOT)
        # A registry that is given no way to retrieve documents fetches nothing.
        resource = DRAFT202012.create_resource(root)
        try:
            self._registry: Registry[Any] = Registry().with_resource(_ROOT, resource).crawl()
        except ValueError as error:
            raise RequestError(f"an $id is not a valid URI: {error}") from None
        self._base = resource.id() or _ROOT

    def __getitem__(self, demand: Demand) -> Any:
        return self._values[demand.path]

    def follow(self, place: Demand, keyword: str) -> Demand | bool:
        """Return the subschema that the reference under `keyword` points to."""
        reference = self[place][keyword]
        if self._dynamic_anchors[reference.partition("#")[2]] > 1:
            raise place.refusal(keyword, "several dynamic anchors have that name")
        try:
            here = self._registry.resolver().lookup(self._uri(place))
            target = here.resolver.lookup(reference).contents
        except (Unresolvable, ValueError, TypeError):
            reason = f"{reference!r} is not in this schema, and nothing is fetched"
            raise place.refusal(keyword, reason) from None
        if isinstance(target, bool):
            return target
        if not isinstance(target, dict):
            raise place.refusal(keyword, f"{reference!r} is not a schema")
        self._check(self._places[id(target)])  # It may lie under a keyword that nobody knows.
        return self._places[id(target)]

    def meets(self, value: Any, demand: Demand) -> bool:
        try:
            validator = Draft202012Validator({"$ref": self._uri(demand)}, registry=self._registry)
            return validator.is_valid(value) == demand.holds
        except Unresolvable as error:
            raise RequestError(f"a $ref under {demand.path} is not in this schema") from error
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            # It reads patterns and follows references that have not been checked, and trusts them.
            raise RequestError(
                f"a value of const or enum cannot be checked against {demand.path}, under which a"
                f" pattern, a $ref or a number is not usable: {error!s:.200}"
            ) from None

    def _uri(self, demand: Demand) -> str:
        return self._base + quote(demand.path, safe="#/~")

    def _check(self, place: Demand) -> None:
        if place.path in self._checked:
            return
        self._checked.add(place.path)
        checker = Draft202012Validator(Draft202012Validator.META_SCHEMA)
        if error := best_match(checker.iter_errors(self[place])):
            path = place.at(*error.absolute_path).path
            raise RequestError(f"not a draft 2020-12 schema at {path}: {error.message[:200]}")

    def _index(self, value: Any, place: Demand, depth: int) -> None:
        if depth > MAX_NESTING:
            raise RequestError(f"it is nested more than {MAX_NESTING} deep")
        if isinstance(value, float) and not math.isfinite(value):
            raise RequestError(f"not valid JSON: {value} at {place.path} is not a finite number")
        self._values[place.path] = value
        if isinstance(value, dict):
            self._places[id(value)] = place
            if isinstance(anchor := value.get("$dynamicAnchor"), str):
                self._dynamic_anchors[anchor] += 1
        if isinstance(value, dict | list):
            for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
                self._index(inner, place.at(step), depth + 1)
