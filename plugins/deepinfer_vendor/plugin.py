"""The offers. Each is partial: what a library has no kernel for goes to the next best backend."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

from deepinfer_core.api import AttentionBackend, Dispatch, Gemm, LayerOps, Offer, Target, hookimpl
from deepinfer_vendor import probe
from deepinfer_vendor.probe import Chip

PRIORITY = 20  # The hardware plugins' own kernels have 10.
DEEP_EP_NCCL = (2, 32, 3)
EVERY_CHIP = tuple(Chip)
BLOCK_SCALED = (Chip.SM100, Chip.ASCEND)
"""The chips that multiply FP8 and FP4 with a scale for each run of 32."""
PROVEN: Mapping[str, Collection[Chip]] = {"tilekernels": [Chip.HOPPER], "deepgemm": [Chip.HOPPER]}
"""The chips on which each adapter has passed the conformance kit with the real libraries."""


def _symbols(prefix: str, names: str) -> list[str]:
    return [f"{prefix}.{name}" for name in names.split()]


CAST = ["tile_kernels.quant.per_token_cast"]
NORM = ["tile_kernels.quant.norm_forward"]
ATTENTION = [
    *_symbols("flash_mla", "get_mla_metadata flash_mla_with_kvcache flash_mla_sparse_fwd"),
    # It came with V4.1's cache formats. Releases before have the same entry points, but not those.
    "flash_mla.fused_norm_rope_attn_rope_cast",
    *_symbols("deep_gemm", "get_num_sms get_paged_mqa_logits_metadata fp8_fp4_paged_mqa_logits"),
    *_symbols("deep_gemm", "get_paged_sparse_mqa_logits_metadata fp8_fp4_paged_sparse_mqa_logits"),
    "tile_kernels.transform.apply_rotary",
    *CAST,
    *NORM,
]
TOP_K = _symbols("deep_select", "topk get_stride_requirement")
PRODUCTS = [
    *_symbols("deep_gemm", "use_deterministic_algorithms get_mk_alignment_for_contiguous_layout"),
    *_symbols("deep_gemm", "bf16_gemm_nt m_grouped_bf16_gemm_nt_contiguous"),
    *_symbols("deep_gemm", "fp8_fp4_gemm_nt m_grouped_fp8_fp4_gemm_nt_contiguous"),
    *_symbols("deep_gemm", "fp8_einsum transform_sf_into_required_layout"),
    "tile_kernels.quant.swiglu_forward",
    *CAST,
]
MASKED = _symbols("deep_gemm", "m_grouped_bf16_gemm_nt_masked m_grouped_fp8_fp4_gemm_nt_masked")
MEGA_MOE = [
    *_symbols("deep_gemm", "SymmBuffer transform_weights_for_mega_moe fp8_fp4_mega_moe"),
    "deep_gemm.transform_sf_into_required_layout",
    *CAST,
]
LAYER_OPS = [
    *CAST,
    *NORM,
    "tile_kernels.moe.moe_topk_gate_forward",
    *_symbols("tile_kernels.engram", "engram_hash engram_gate_fwd"),
    *_symbols("tile_kernels.mhc", "mhc_reduce_partials_and_rmsnorm_fwd mhc_pre_split_mixes_fwd"),
    *_symbols("tile_kernels.mhc", "mhc_sinkhorn_fwd mhc_pre_apply_mix_fwd mhc_post_fwd"),
]


def _offer(
    target: Target,
    name: str,
    path: str,
    symbols: Sequence[str],
    *,
    runs_on: Collection[Chip] = EVERY_CHIP,
    preferred_on: Collection[Chip] = BLOCK_SCALED,
    objection: str | None = None,
    priority: int = PRIORITY,
    batch_invariant: bool = True,
    capturable: bool = True,
) -> Offer[Any]:
    import torch

    chip = probe.identify(target.platform)
    if chip not in runs_on:
        *others, last = runs_on
        objection = f"needs {', '.join(others)} or {last}"
    elif target.dtype != torch.bfloat16:
        objection = "runs only in bfloat16"
    return Offer(
        name,
        lambda base: resolve_name(f"deepinfer_vendor.{path}")(target, chip, base),
        priority=priority if chip in preferred_on else -1,
        unsupported=objection or probe.why_missing(symbols),
        batch_invariant=batch_invariant,
        capturable=capturable,
        proven=chip in PROVEN.get(name, ()),
        partial=True,
    )


def _why_no_exchange(target: Target) -> str | None:
    if target.ranks is None:
        return "needs several ranks"
    if not target.ranks.direct:
        return "needs a device for each rank"
    if target.settings.eplb_interval or target.settings.num_redundant_experts:
        return "cannot move or copy experts"
    return None


def _why_no_deep_ep(target: Target, *, on_ascend: bool) -> str | None:
    assert target.ranks
    if on_ascend:
        return "needs an even number of ranks" if target.ranks.size % 2 else None
    if (found := probe.nccl_version()) is None or found < DEEP_EP_NCCL:
        wanted, loaded = (".".join(map(str, each)) for each in (DEEP_EP_NCCL, found or ["none"]))
        return f"needs NCCL {wanted} or later, and PyTorch has loaded {loaded}"
    # Machines that share one NVLink domain need no RDMA, which the user tells it by this variable.
    if not (target.ranks.on_one_machine or probe.has_rdma() or os.getenv("EP_DISABLE_GIN") == "1"):
        return "needs RDMA between machines"
    return None


@hookimpl
def deepinfer_attention(target: Target) -> Iterator[Offer[AttentionBackend]]:
    dense = None if "sparse_attention" in target.features else "has only sparse attention"
    for name, path, symbols, priority in [
        ("flashmla", "attention:FlashMla", ATTENTION, PRIORITY),
        ("deepselect", "attention:FlashMlaWithDeepSelect", TOP_K + ATTENTION, PRIORITY + 1),
    ]:
        yield _offer(
            target, name, path, symbols, runs_on=BLOCK_SCALED, objection=dense, priority=priority
        )


@hookimpl
def deepinfer_gemm(target: Target) -> Iterator[Offer[Gemm]]:
    masked = [] if probe.identify(target.platform) == Chip.ASCEND else MASKED
    yield _offer(target, "deepgemm", "gemm:DeepGemm", PRODUCTS + masked)


@hookimpl
def deepinfer_layer_ops(target: Target) -> Iterator[Offer[LayerOps]]:
    mixes = ["deep_gemm.tf32_hc_prenorm_gemm"] if "hyper_connections" in target.features else []
    yield _offer(target, "tilekernels", "layer_ops:TileKernels", LAYER_OPS + mixes)


@hookimpl
def deepinfer_dispatch(target: Target) -> Iterator[Offer[Dispatch]]:
    on_ascend = probe.identify(target.platform) == Chip.ASCEND
    objection = _why_no_exchange(target)
    across_machines = target.ranks and not target.ranks.on_one_machine
    yield _offer(
        target,
        "deepep",
        "dispatch:DeepEp",
        ["deep_ep.EPBuffer"],
        # One machine of Hoppers is served by the engine's own exchange, which is invariant.
        preferred_on=EVERY_CHIP if across_machines else BLOCK_SCALED,
        objection=objection or _why_no_deep_ep(target, on_ascend=on_ascend),
        # A rank sums and rounds its own experts' outputs, so the bits depend on where they are.
        batch_invariant=False,
        capturable=not on_ascend,
    )
    yield _offer(
        target,
        "deepgemm",
        "dispatch:MegaMoe",
        MEGA_MOE,
        runs_on=BLOCK_SCALED,
        # It leaves out one of the model's roundings: that of the activation to bfloat16.
        preferred_on=(),
        objection=objection,
        batch_invariant=False,
        capturable=not on_ascend,
    )
