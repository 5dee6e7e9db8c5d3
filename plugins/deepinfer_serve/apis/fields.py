"""The base of the request types. A field is honoured, or accepted, or refused by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from deepinfer_core.api import RequestError
from deepinfer_core.api.errors import nearest
from deepinfer_core.api.record import explain
from deepinfer_serve.apis.call import without_nulls

BY_TYPE = Field(discriminator="type")
FIRST_ERROR = Field(fail_fast=True)


class Fields(BaseModel):
    """The fields that a subclass declares are honoured. A null is the same as nothing."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    accepted: ClassVar[frozenset[str]] = frozenset()
    """These have no bearing on the answer."""
    unsupported: ClassVar[Mapping[str, Any]] = {}
    """Features that we lack, each with the value that asks for nothing."""

    @classmethod
    def read(cls, body: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise RequestError(explain(error)) from None

    @classmethod
    def honoured(cls) -> set[str]:
        return {field.alias or name for name, field in cls.model_fields.items()}

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given, honoured = without_nulls(values), cls.honoured()
        for key, value in given.items():
            if key in cls.unsupported:
                if value != cls.unsupported[key]:
                    raise ValueError(f"{key} is not supported")
            elif key not in honoured and key not in cls.accepted:
                raise ValueError(f"unknown field {key[:80]!r}; {nearest(key[:80], honoured)}")
        return given


def text_as(expand: Callable[[str], object]) -> BeforeValidator:
    """Where a string is short for something longer, spell that out."""
    return BeforeValidator(lambda value: expand(value) if isinstance(value, str) else value)


def default_type(kind: str) -> BeforeValidator:
    def fill(value: object) -> object:
        if isinstance(value, dict) and value.get("type") is None:
            return value | {"type": kind}
        return value

    return BeforeValidator(fill)
