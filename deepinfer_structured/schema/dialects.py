"""Schemas as tools and people write them, where draft 2020-12 would refuse or misread them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from jsonschema import Draft202012Validator

from deepinfer_core.api import RequestError

_ONE_OR_A_LIST = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("prefixItems", "items", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
)
_BY_NAME = ("$defs", "definitions", "properties", "patternProperties", "dependentSchemas")
_ASSERTING = {keyword.lower(): keyword for keyword in Draft202012Validator.VALIDATORS}
_OTHER_KEYWORDS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "contentSchema", "definitions", "dependencies"),
    *("then", "else", "minContains", "maxContains"),
}


def standardise(root: Any) -> None:
    """Rewrite older forms in place, and refuse what is meant to constrain but would not."""
    if isinstance(root, dict) and root.keys().isdisjoint(_ASSERTING.values()):
        for key in root:
            if key not in _OTHER_KEYWORDS and not key.startswith(("$", "x-", "_")):
                raise RequestError(
                    f"it would allow any JSON, since {key[:40]!r} is not a keyword; "
                    'give the schema itself, such as {"type": "object", "properties": {...}}'
                )
    pending = [("#", root)]
    for path, schema in pending:
        if isinstance(schema, dict):
            _refuse_misspelling(path, schema)
            _upgrade(schema)
            pending += _subschemas(path, schema)


def pointer(path: str, *steps: str | int) -> str:
    escaped = (str(step).replace("~", "~0").replace("/", "~1") for step in steps)
    return "/".join([path, *escaped])


def _refuse_misspelling(path: str, schema: dict[str, Any]) -> None:
    for key, value in schema.items():
        # An underscore at either end marks a key as private, or as switched off.
        meant = _ASSERTING.get(key.replace("_", "").lower(), key)
        if key == key.strip("_") and meant not in schema and value is not None:
            raise RequestError(f"{key} at {pointer(path, key)} is not a keyword; write {meant}")


def _upgrade(schema: dict[str, Any]) -> None:
    schema.pop("default", None)  # Pydantic's may be NaN or infinite, and it asserts nothing.
    if isinstance(schema.get("$schema"), str):
        del schema["$schema"]  # The validator would read the upgraded schema by its older draft.
    if isinstance(schema.get("items"), list) and "prefixItems" not in schema:
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema.pop("additionalItems")
    if isinstance(reference := schema.get("$ref"), str):
        schema["$ref"] = re.sub(r"/items(?=/\d+(?:/|$))", "/prefixItems", reference)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and bound in schema and schema.pop(exclusive):
            schema[exclusive] = schema.pop(bound)


def _subschemas(path: str, schema: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            yield from ((pointer(path, keyword, name), one) for name, one in value.items())
        elif keyword in _ONE_OR_A_LIST and isinstance(value, list):
            yield from ((pointer(path, keyword, index), one) for index, one in enumerate(value))
        elif keyword in _ONE_OR_A_LIST:
            yield pointer(path, keyword), value
