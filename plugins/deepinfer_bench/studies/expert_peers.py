"""The two products of FP4 experts, in our kernel and in other libraries'.

Each is given random inputs that are already rounded, and sorted if it wants them so. Only ours and
`matmul_ogs` also apply the activation. The FP8 tensor cores keep about 14 bits of a sum, so ours
and DeepGEMM promote it to float32 after every 128 values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from deepinfer_core.api import SWIGLU, MlpWeights, Weight
from deepinfer_nvidia import fp8
from deepinfer_nvidia.csrc.fp8_matmul import Fp8Product, Picks

Call = Callable[[], object]
Library = Callable[[Tensor], Iterator[tuple[str, Call]]]
"""From the [T, k] ids of picks, to a call for each of the library's ways to run them."""


def installed() -> dict[str, Callable[[MlpWeights], Library]]:
    known = {"deepinfer_nvidia": _ours, "humming": _humming}
    known |= {"deep_gemm": _deep_gemm, "triton_kernels": _matmul_ogs}
    return {name: make for name, make in known.items() if find_spec(name)}


def _normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16).to(dtype)


def _codes(*shape: int) -> Tensor:
    return _normal(*shape).mul_(60).clamp_(-448, 448).to(torch.float8_e4m3fn)


def _both(calls: list[Call]) -> Call:
    return lambda: [call() for call in calls]


def _ours(weights: MlpWeights) -> Library:
    count, (d, width) = len(weights.down.data), weights.down.shape
    gate_up = Fp8Product(weights.gate_up, count, activation=SWIGLU, limit=weights.limit)
    down = Fp8Product(weights.down, count)

    def calls(ids: Tensor) -> Iterator[tuple[str, Call]]:
        picks, factors = Picks(ids, count, ids.numel()), torch.rand(ids.shape)
        x, hidden = fp8.encode(_normal(len(ids), d)), fp8.encode(_normal(ids.numel(), width))
        yield "products", _both([partial(gate_up, x, picks, factors), partial(down, hidden, picks)])

    return calls


def _humming(weights: MlpWeights) -> Library:
    """MXFP4 weights and FP8 inputs. It promotes only if those have a scale for each group."""

    def make(weight: Weight, group: int) -> Any:
        layer = resolve_name("humming.layer:HummingLayer")(
            *weight.shape,
            weight_config={"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
            input_config={"dtype": "float8e4m3", "group_size": group},
            num_experts=len(weight.data),
            torch_dtype=torch.bfloat16,
        ).cuda()
        layer.weight.data.view(torch.uint8).copy_(weight.data)
        layer.weight_scale.data.view(torch.uint8).copy_(weight.scales)
        layer.transform()
        return layer

    def call(layer: Any, ids: Tensor, form: str, picks_per_row: int) -> Call:
        kind, total = resolve_name("humming.config:GemmType")(form), ids.numel()
        tuning = resolve_name("humming.tune:get_heuristics_config")(
            layer.humming_config, total, gemm_type=kind
        )
        tile = tuning["block_shape"][0]
        sort = resolve_name("humming.testing.data:generate_moe_tensors")
        names = "expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"
        lists = dict(zip(names, sort(ids, layer.num_experts, kind, tile)[1:], strict=True))
        rows, group = total // picks_per_row, layer.humming_config.input_scale_group_size
        return partial(
            layer,
            _codes(rows, layer.shape_k),
            input_scale=torch.rand(rows, layer.shape_k // group if group else 1),
            top_k=picks_per_row,
            valid_shape_m=total,
            compute_config={"gemm_type": form},
            tuning_config=tuning,
            **lists,
        )

    layers = {
        sums: (make(weights.gate_up, group), make(weights.down, group))
        for sums, group in (("promoted", 128), ("unpromoted", 0))
    }

    def calls(ids: Tensor) -> Iterator[tuple[str, Call]]:
        for sums, (gate_up, down) in layers.items():
            for form, k in (("indexed", ids.shape[1]), ("grouped_contiguous", 1)):
                both = _both([call(gate_up, ids, form, k), call(down, ids, form, 1)])
                yield f"{sums} {form}", both

    return calls


def _deep_gemm(weights: MlpWeights) -> Library:
    """On Hopper it has no FP4, so its weights are FP8, with a scale for each block of 128 x 128."""
    library, count = import_module("deep_gemm"), len(weights.down.data)
    stacks = [
        (torch.stack([_codes(n, k) for _ in range(count)]), torch.rand(count, n // 128, k // 128))
        for n, k in (weights.gate_up.shape, weights.down.shape)
    ]

    def call(name: str, stack: tuple[Tensor, Tensor], rows: tuple[int, ...], *layout: Any) -> Call:
        _, n, k = stack[0].shape
        x = _codes(*rows, k), library.get_mn_major_tma_aligned_tensor(torch.rand(*rows, k // 128))
        product = getattr(library, f"m_grouped_fp8_gemm_nt_{name}")
        return partial(product, x, stack, torch.empty(*rows, n, dtype=torch.bfloat16), *layout)

    def calls(ids: Tensor) -> Iterator[tuple[str, Call]]:
        counts, tile = ids.flatten().bincount(minlength=count), 128
        rooms = (counts + tile - 1) // tile * tile
        owners = torch.arange(count).repeat_interleave(rooms)
        places = torch.arange(len(owners)) - (rooms.cumsum(0) - rooms)[owners]
        owners = owners.where(places < counts[owners], -1).int()
        yield "contiguous", _both([call("contiguous", s, (len(owners),), owners) for s in stacks])
        layout = (count, int(rooms.max())), counts.int(), -(-ids.numel() // count)
        yield "masked", _both([call("masked", stack, *layout) for stack in stacks])

    return calls


def _matmul_ogs(weights: MlpWeights) -> Library:
    """MXFP4 weights and bfloat16 inputs, with the settings that vLLM gives it on Hopper."""
    ogs, tensor, layout, routing, swiglu, flags = (
        import_module(f"triton_kernels.{name}")
        for name in (
            *("matmul_ogs", "tensor", "tensor_details.layout", "routing", "swiglu"),
            "matmul_ogs_details.opt_flags",
        )
    )
    flags.update_opt_flags_constraints({"split_k": 1})

    def make(weight: Weight) -> Callable[..., Tensor]:
        assert weight.scales is not None
        kind, options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
        codes = tensor.wrap_torch_tensor(weight.data.mT, dtype=tensor.FP4)
        codes = tensor.convert_layout(codes, kind, **options)
        kind, options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
        scales = tensor.convert_layout(tensor.wrap_torch_tensor(weight.scales.mT), kind, **options)
        precision = ogs.PrecisionConfig(weight_scale=scales)
        return partial(ogs.matmul_ogs, w=codes, bias=None, precision_config=precision)

    gate_up, down, (d, _) = make(weights.gate_up), make(weights.down), weights.down.shape
    gating = ogs.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit"))
    activation = ogs.FusedActivation(gating, (1.0, weights.limit), 2)

    def calls(ids: Tensor) -> Iterator[tuple[str, Call]]:
        logits = torch.zeros(len(ids), len(weights.down.data)).scatter_(1, ids.long(), 1)
        (data, gather, _), x = routing.routing_torch(logits, ids.shape[1]), _normal(len(ids), d)
        first = partial(gate_up, x, gather_indx=gather, fused_activation=activation)
        yield "matmul_ogs", lambda: down(first(routing_data=data), routing_data=data)

    return calls
