"""Launches `sparse_attention.cu`."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from deepinfer_core.api import WindowLayer
from deepinfer_nvidia.csrc.driver import Module, pack
from deepinfer_nvidia.csrc.fp8_rows import TAIL
from deepinfer_nvidia.kernels.launch import cdiv, multiprocessors
from deepinfer_nvidia.v41.attend import Reach, Sources

SHAPE = 64, 512, 64
"""The heads, their channels, and how many of those are rotated."""
GROUPS = 8
"""It can round its result for a product with so many blocks."""
SHARED_BYTES = 224 * 1024


@cache
def module(heads: int) -> Module:
    # With fewer heads the registers have room for more operands.
    constants = {"HEADS": heads, "DEPTH": 2 if heads == 64 else 3, "SHARED_BYTES": SHARED_BYTES}
    return Module("sparse_attention.cu", constants, [heads])


def choose_heads(tokens: int, processors: int) -> int:
    """Return how many of a token's heads a block takes. The choice changes no bit."""
    return next((heads for heads in (16, 32) if tokens * 64 // heads <= processors), 64)


def attend(
    sources: Sources, layer: WindowLayer, places: Tensor, reach: Reach, *, rounds: bool
) -> Tensor:
    """The queries are not yet rotated, and the result takes their place.

    The previous kernel must be `make_window_entry`. If it `rounds`, it returns each token's rows.
    """
    out: Tensor = sources.queries.flatten(1)
    table = sources.page_table
    tokens, processors = len(out), multiprocessors(out.device)
    width = out.shape[1] + GROUPS * TAIL
    rows = out.new_empty(tokens, width, dtype=torch.uint8) if rounds else None
    if tokens:
        heads = choose_heads(tokens, processors)
        caches = sources.ring, sources.fresh, sources.entries, sources.selected, table
        tensors = out, *caches, places, layer.rotary, layer.sinks, rows
        strides = out.stride(0), 0 if table is None else table.stride(0)
        sizes = tokens, *vars(reach).values(), cdiv(1 << 32, reach.per_page)
        module(heads).launch(
            "sparse_attention",
            pack("10P2q7iI", *tensors, *strides, *sizes),
            blocks=min(tokens * 64 // heads, processors),
            threads=384,
            shared_bytes=SHARED_BYTES,
        )
    return out if rows is None else rows
