"""Matching the tensors that a model lists with those that a checkpoint holds."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from deepinfer_core.api import TensorSpec

# What torch.compile, FSDP, activation checkpointing and DDP add to the names in a state_dict().
_WRAPPERS = re.compile(
    r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.|^(?:module\.)+"
)


def unwrap(name: str) -> str:
    while (shorter := _WRAPPERS.sub("", name)) != name:
        name = shorter
    return name


@dataclass(frozen=True)
class Match:
    sources: dict[str, str]
    """The stored name of each listed tensor that was found."""
    missing: list[str]
    problems: list[str]


def match(
    specs: Mapping[str, TensorSpec], stored: Iterable[str], ignores: Callable[[str], bool]
) -> Match:
    plain = {unwrap(name): name for name in stored}
    sources = {name: plain[name] for name in specs if name in plain}
    return Match(sources, [name for name in specs if name not in sources], [])
