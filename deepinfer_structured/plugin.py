"""The hooks."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from deepinfer_core.api import ConstraintEngine, Offer, Options, Settings, Vocabulary, hookimpl
from deepinfer_structured.engine import StructuredEngine

_LIBRARIES = {"xgrammar": "xgrammar", "outlines": "outlines_core"}


class StructuredOptions(Options):
    engine: Literal["xgrammar", "outlines"] = "xgrammar"
    """The library that builds the masks. outlines cannot enforce what is recursive."""
    compile_timeout: float = Field(30.0, gt=0, le=86_400)
    """Seconds after which a constraint that is still compiling is refused."""
    max_whitespace: int = Field(8, ge=0, le=256)
    """The most characters of whitespace between two parts of a JSON document."""


@hookimpl
def deepinfer_options() -> type[Options]:
    return StructuredOptions


@hookimpl
def deepinfer_constraint_engine(
    settings: Settings, vocabulary: Vocabulary
) -> Iterator[Offer[ConstraintEngine]]:
    options = settings.plugins.options("structured", StructuredOptions)
    library = _LIBRARIES[options.engine]
    yield Offer(
        options.engine,
        lambda: StructuredEngine(
            f"deepinfer_structured.backends.{options.engine}",
            vocabulary,
            compile_timeout=options.compile_timeout,
            max_whitespace=options.max_whitespace,
        ),
        unsupported=None if importlib.util.find_spec(library) else f"{library} is not installed",
        batch_invariant=True,
        capturable=True,
    )
