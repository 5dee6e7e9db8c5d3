"""Other libraries' products with packed weights, at the shapes of ours.

A peer does only the products: it runs no activation, and is given its input already quantised.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pkgutil import resolve_name

import torch

from deepinfer_bench.recorder import PackedMatrix

Call = Callable[[], object]
Peer = Callable[[PackedMatrix, int, torch.device], Call]

HUMMING_TYPES = {"e4m3": "float8e4m3", "e2m1": "float4e2m1", "int4": "int4"}
# By the size of a group, the scales of MXFP4 and of NVFP4.
HUMMING_FP4_SCALES = {
    32: {"scale_dtype": "float8e8m0"},
    16: {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}


def peers_for(matrix: PackedMatrix, device: torch.device) -> Iterator[tuple[str, Peer]]:
    if matrix.format == "e4m3":
        yield "torch._scaled_mm", _scaled_mm
    if device.type == "cuda" and find_spec("humming"):
        yield "humming", _humming


def _scaled_mm(matrix: PackedMatrix, rows: int, device: torch.device) -> Call:
    """With one scale for each tensor, which is its fastest form."""
    x, weight = (
        torch.randn(height, matrix.columns, device=device).to(torch.float8_e4m3fn)
        for height in (rows, matrix.rows)
    )
    one = torch.ones((), device=device)
    return partial(torch._scaled_mm, x, weight.T, one, one, out_dtype=torch.bfloat16)


def _humming(matrix: PackedMatrix, rows: int, device: torch.device) -> Call:
    random = partial(torch.randn, dtype=torch.bfloat16, device=device)
    config = {"dtype": HUMMING_TYPES[matrix.format], "group_size": matrix.group_size}
    layer = resolve_name("humming.layer:HummingLayer")(
        shape_n=matrix.rows,
        shape_k=matrix.columns,
        weight_config=config
        | (HUMMING_FP4_SCALES[matrix.group_size] if matrix.format == "e2m1" else {}),
        torch_dtype=torch.bfloat16,
    ).to(device)
    layer.load_from_unquantized(random(matrix.rows, matrix.columns))
    layer.transform()
    # Left to itself it makes the same choice, but first compiles its kernels for every batch size.
    tuning = resolve_name("humming.tune:get_heuristics_config")(layer.humming_config, rows)
    return partial(layer, random(rows, matrix.columns), tuning_config=tuning)
