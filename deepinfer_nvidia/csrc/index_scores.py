"""Compiles `index_scores.cu`."""

from __future__ import annotations

from functools import cache

from deepinfer_nvidia.csrc.driver import Module

SHAPE = 32, 128, 8
"""The heads, their channels, and the entries of a block."""


def resident(tokens: int) -> int:
    """Return how many blocks share a multiprocessor, if each takes so many tokens."""
    return 5 if tokens == 1 else 4


@cache
def module(tokens: int) -> Module:
    return Module(
        "index_scores.cu", {"TOKENS": tokens, "RESIDENT": resident(tokens)}, [32 * tokens]
    )
