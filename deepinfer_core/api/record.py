"""The base of every record that users fill in."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from deepinfer_core.api.errors import nearest


class Options(BaseModel):
    """A frozen record that refuses an unknown key and names the nearest valid one."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict) and cls.model_config.get("extra") == "forbid":
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}; {nearest(str(key), cls.model_fields)}")
        return values


def explain(error: ValidationError, *, under: str = "") -> str:
    """Put a validation error on one line, each problem after the path of its key."""
    problems = []
    for problem in error.errors(include_url=False):
        path = ".".join(str(part) for part in (under, *problem["loc"]) if part != "")
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{path}: {message}" if path else message)
    return "; ".join(problems)
