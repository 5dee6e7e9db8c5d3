"""What the methods share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

from deepinfer_core.api import MatrixKind, StartupError, WeightFormat

Size = Annotated[int, Field(gt=0, le=1 << 24)]


def _check_group_size(size: int) -> int:
    if size != -1 and (size <= 0 or size % 8):
        raise ValueError("must be a multiple of 8, or -1 for whole rows")
    return size


GroupSize = Annotated[int, Field(le=1 << 24), AfterValidator(_check_group_size)]


class Section(BaseModel, frozen=True):
    """A field's type lists the values that are supported. Other keys only tell how it was made."""

    @model_validator(mode="before")
    @classmethod
    def _null_is_default(cls, raw: Any) -> Any:
        if not isinstance(raw, Mapping):
            return raw
        return {key: value for key, value in raw.items() if value is not None}


class Method(Section, frozen=True):
    @classmethod
    def read(cls, name: str, raw: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            first = error.errors()[0]  # A list of modules may repeat it thousands of times.
            key = ".".join(map(str, ("quantization_config", *first["loc"])))
            given = f" = {first['input']!r}" if isinstance(first["input"], str | int) else ""
            reason = first["msg"].removeprefix("Value error, ")
            raise StartupError(
                f"this variant of {name} is not supported: {key}{given}: {reason}"
            ) from None

    @abstractmethod
    def __call__(self, name: str, kind: MatrixKind) -> WeightFormat | None: ...


class Modules:
    """A list of modules, each with all that it holds.

    An entry is any run of a name's dotted parts, with `*` as a wildcard. So `mlp.gate` is a router,
    and is not `mlp.gate_proj`.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = {entry.strip(".") for entry in entries}
        self._patterns = [f"*.{entry}.*" for entry in self._entries if "*" in entry]

    def __contains__(self, name: str) -> bool:
        listed = not self._entries.isdisjoint(_runs(name))
        return listed or any(fnmatchcase(f".{name}.", pattern) for pattern in self._patterns)


def _runs(name: str) -> Iterator[str]:
    parts = name.split(".")
    for end in range(1, len(parts) + 1):
        yield from (".".join(parts[start:end]) for start in range(end))


def lowercase(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value
