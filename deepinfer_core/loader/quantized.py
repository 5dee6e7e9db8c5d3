"""Which matrices of a quantised checkpoint are quantised.

A config's lists of modules often leave out a plain one. They may spell its name as another version
of transformers does, and have no entry for what was no linear module when they were written, such
as a router or a stack of experts. So the config says how, and the stored tensors say whether.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from deepinfer_core.api import MatrixKind, Quantization, WeightFormat
from deepinfer_core.loader.names import BODY, unwrap

# Only the tensors' names are wanted, and any format can hold a matrix of this shape.
_ANY_SHAPE = 1024, 1024
_EXPERT = re.compile(r"\.\d+\.\w+$")


def where_stored(quantization: Quantization, stored: Collection[str]) -> Quantization:
    """Leave a matrix plain if it is stored without any of the tensors that its format adds."""
    held = {_plain_name(name) for name in stored}

    def format_of(name: str, kind: MatrixKind) -> WeightFormat | None:
        format, name = quantization(name, kind), _plain_name(name)
        # A head may be tied, and an expert in a stack. Any other that is not here has another name.
        places = f"{name}.weight", _EXPERT.sub(".down_proj", name)
        if format is None or (kind != "head" and held.isdisjoint(places)):
            return format
        specs = format.tensors(name, _ANY_SHAPE)
        listed = {*specs, *(part.name for spec in specs.values() for part in spec.also)}
        added = listed - {f"{name}.weight"}
        return None if added and held.isdisjoint(added) else format

    return format_of


def _plain_name(name: str) -> str:
    return unwrap(name).removeprefix(BODY)
