"""Experts spread over ranks: DeepEP around any products, or DeepGEMM's Mega MoE for all of it."""

from __future__ import annotations

import math
import os
import uuid
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from deepinfer_core.api import (
    Dispatch,
    Experts,
    Gemm,
    Layer,
    Mixture,
    MlpWeights,
    Ranks,
    Rewritable,
    StartupError,
    Target,
)
from deepinfer_core.reference import Rounds
from deepinfer_vendor.formats import WIDTH_STEP, cast, shape_of, weight_pair
from deepinfer_vendor.probe import Chip

# Neither a drafter's pass nor the check at start-up is held to the step's budget of tokens.
DRAFTS_PER_SEQUENCE = 16
MIN_CAPACITY = 1024
MIN_MEGA_WIDTH_ON_ASCEND = 512


class _Spread(Dispatch):
    """Each rank holds an equal run of a layer's experts. Other layers go to the other backend."""

    def __init__(self, target: Target, chip: Chip, base: Dispatch) -> None:
        assert target.ranks
        self._ranks, self._chip, self._base = target.ranks, chip, base
        settings, platform = target.settings, target.platform
        self._group = _process_group(target.ranks, platform.device)
        self._capacity = max(
            settings.max_num_batched_tokens or platform.default_max_num_batched_tokens,
            (settings.max_num_seqs or platform.default_max_num_seqs) * DRAFTS_PER_SEQUENCE,
            MIN_CAPACITY,
        )
        self._buffers: dict[tuple[int, ...], Any] = {}
        """Layers of one shape share one. It is made in their first pass, which all ranks join."""

    def held(self, num_experts: int) -> Sequence[int]:
        share, uneven = divmod(num_experts, self._ranks.size)
        if uneven:
            return self._base.held(num_experts)
        return range(self._ranks.rank * share, (self._ranks.rank + 1) * share)

    def mixture(
        self,
        num_experts: int,
        load: Callable[[Sequence[int]], MlpWeights],
        *,
        gemm: Gemm,
        shared: Layer | None = None,
    ) -> Mixture:
        if num_experts % self._ranks.size:
            return self._base.mixture(num_experts, load, gemm=gemm, shared=shared)
        mix = self._mixture(num_experts, load(self.held(num_experts)), gemm, shared)

        def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
            if len(x) > self._capacity:
                raise RuntimeError(
                    f"a pass of {len(x):,} tokens does not fit the experts' buffer of "
                    f"{self._capacity:,}; raise max_num_batched_tokens"
                )
            ids = expert_ids.long()
            if (live := self._ranks.live_tokens) is not None:
                ids = ids.masked_fill(torch.arange(len(x), device=x.device)[:, None] >= live, -1)
            return mix(x.contiguous(), ids.contiguous(), weights.contiguous())

        return Rewritable.of(run, mix)

    def around(
        self, num_experts: int, experts: Experts, *, gemm: Gemm, shared: Layer | None = None
    ) -> Mixture:
        """The link to the host is then the limit, and the other backend holds the same experts."""
        return self._base.around(num_experts, experts, gemm=gemm, shared=shared)

    @abstractmethod
    def _mixture(
        self, num_experts: int, held: MlpWeights, gemm: Gemm, shared: Layer | None
    ) -> Mixture:
        """Its ids are int64, and -1 for padding."""


def _process_group(ranks: Ranks, device: torch.device) -> Any:
    """The libraries take a whole ProcessGroup, and the engine has only its backend."""
    c10d = import_module("torch._C._distributed_c10d")
    # NCCL and HCCL make the communicator, which the libraries borrow, on first use. This one also
    # gives all ranks one name for the group, which no other engine in the process has.
    drawn = torch.tensor([list(uuid.uuid4().bytes)] * ranks.size, device=device)
    name = bytes(ranks.exchange(drawn)()[0].tolist()).hex()
    group = c10d.ProcessGroup(c10d.PrefixStore(name, ranks.store), ranks.rank, ranks.size)
    kinds = group.BackendType
    kind = {"cuda": kinds.NCCL, "cpu": kinds.GLOO}.get(device.type, kinds.CUSTOM)
    group._set_default_backend(kind)
    group._register_backend(device, kind, ranks.backend)
    group._set_group_name(name)
    # PyTorch's symmetric memory looks it up by that name. The registry does not keep it alive.
    c10d._register_process_group(name, group)
    return group


class DeepEp(_Spread):
    """It allocates a row for each pick that arrives, so it too is called in `Rounds`."""

    def __init__(self, target: Target, chip: Chip, base: Dispatch) -> None:
        super().__init__(target, chip, base)
        self._rounds, self._device = Rounds(self._ranks), target.platform.device
        # Its own limit of 100 s would end a rank that waits while another compiles its kernels.
        self._timeout = math.ceil(target.settings.rank_timeout)
        if self._ranks.on_one_machine:
            # Otherwise it insists on RDMA, although it would send nothing that way.
            os.environ.setdefault("EP_DISABLE_GIN", "1")

    def _mixture(
        self, num_experts: int, held: MlpWeights, gemm: Gemm, shared: Layer | None
    ) -> Mixture:
        experts, ranks, share = gemm.experts(held), self._ranks, num_experts // self._ranks.size
        first_experts = share * torch.arange(ranks.size + 1, device=self._device)
        send = partial(self._round, num_experts, experts)

        def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            if ranks.same_shapes:
                runs = self._rounds.of_tokens(len(x), ranks.size * min(ids.shape[1], share))
                cuts = [slice(each.start, each.stop) for each in runs]
                parts = [send(x[cut], ids[cut], weights[cut], shared) for cut in cuts]
                return parts[0] if len(parts) == 1 else torch.cat(parts)
            first, *later = self._rounds.of_picks(ids, first_experts)
            total = send(x, _only(ids, first.picks) if later else ids, weights, shared)
            for each in later:
                total += send(x, _only(ids, each.picks), weights, None)
            return total

        return Rewritable.of(run, experts)

    def _round(
        self,
        num_experts: int,
        experts: Experts,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        shared: Layer | None,
    ) -> Tensor:
        buffer, same_shapes = self._buffer(x.shape[1], expert_ids.shape[1]), self._ranks.same_shapes
        arriving = buffer.dispatch(
            x,
            topk_idx=expert_ids,
            topk_weights=weights,
            num_experts=num_experts,
            # Unless the host waits for the counts, rows are allocated for the worst routing.
            # That is little only if every rank is known to bring as few tokens as this one.
            num_max_tokens_per_rank=max(len(x), 1) if same_shapes else self._capacity,
            do_cpu_sync=not same_shapes,
            expert_alignment=1,
            do_expand=True,
            async_with_compute_stream=True,
            defer_epilogue=True,
        )
        bias = shared(x) if shared and len(x) else None
        rows, _, factors, handle = arriving.wait()
        if len(rows):
            ends = handle.psum_num_recv_tokens_per_expert
            numbers = torch.arange(len(rows), dtype=ends.dtype, device=x.device)
            ids = torch.searchsorted(ends, numbers, right=True, out_int32=True)
            ids.masked_fill_(ids == len(ends), -1)
            rows = experts(rows, ids[:, None], factors[:, None])[:, 0].contiguous()
        combined: Tensor = buffer.combine(rows, handle, bias=bias)[0]
        return combined

    def _buffer(self, width: int, top_k: int) -> Any:
        if (width, top_k) not in self._buffers:
            buffer = self._buffers[width, top_k] = import_module("deep_ep").EPBuffer(
                self._group,
                num_max_tokens_per_rank=self._capacity,
                hidden=width,
                num_topk=top_k,
                num_cpu_timeout_secs=self._timeout,
                num_gpu_timeout_secs=self._timeout,
                # Its destructor would wait for all ranks, on whichever thread and device drops it.
                explicitly_destroy=True,
            )
            self._ranks.at_close(buffer.destroy)
        return self._buffers[width, top_k]


def _only(expert_ids: Tensor, picks: Tensor) -> Tensor:
    """Return the ids with every other pick made padding."""
    ids = expert_ids.flatten()
    return torch.full_like(ids, -1).scatter_(0, picks, ids[picks]).view_as(expert_ids)


class MegaMoe(_Spread):
    """One kernel sends the tokens, runs both products and the activation, and sums the results."""

    rounds_activation = False

    def _mixture(
        self, num_experts: int, held: MlpWeights, gemm: Gemm, shared: Layer | None
    ) -> Mixture:
        library, limit, widths = import_module("deep_gemm"), held.limit, shape_of(held.down)
        if held.down.format != "fp4" or any(width % WIDTH_STEP for width in widths):
            raise StartupError(
                f"dispatch 'deepgemm' needs FP4 experts whose widths are multiples of {WIDTH_STEP}"
            )
        if self._chip == Chip.ASCEND and widths[1] < MIN_MEGA_WIDTH_ON_ASCEND:
            raise StartupError(
                f"dispatch 'deepgemm' needs experts at least {MIN_MEGA_WIDTH_ON_ASCEND} wide here"
            )
        first, second = library.transform_weights_for_mega_moe(
            weight_pair(held.gate_up), weight_pair(held.down)
        )

        def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
            buffer = self._buffer(num_experts, expert_ids.shape[1], *widths)
            if count := len(x):
                buffer.x[:count], buffer.x_sf[:count] = cast(x, "fp8")
                buffer.topk_idx[:count], buffer.topk_weights[:count] = expert_ids, weights
            out = torch.empty_like(x)
            library.fp8_fp4_mega_moe(out, first, second, buffer, activation_clamp=limit)
            return out.add_(shared(x)) if shared and count else out

        return run

    def _buffer(self, num_experts: int, *shape: int) -> Any:
        """`shape` is the picks of a token, its width, and an expert's."""
        if (key := (num_experts, *shape)) not in self._buffers:
            make = import_module("deep_gemm").SymmBuffer
            self._buffers[key] = make(self._group, num_experts, self._capacity, *shape)
        return self._buffers[key]
