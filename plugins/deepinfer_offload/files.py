"""Experts that stay in the checkpoint's files, and are read whenever they are picked.

This is for the CPU, whose memory is the host's, and for a device with no `HostLink`. The host has
to know the picks, so it waits for the device at each layer.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from deepinfer_core.api import Dispatch, ExpertOffload, Experts, Gemm, Rewritable, Target
from deepinfer_offload.dispatch import Load, OffloadingDispatch
from deepinfer_offload.plan import MemoryPlan


class FileOffload(ExpertOffload):
    def __init__(self, target: Target, plan: MemoryPlan) -> None:
        super().__init__(plan.residency)
        self._plan, self._fetched = plan, 0

    def stats(self) -> dict[str, int]:
        return {"streamed_experts": self._fetched}

    def wrap(self, dispatch: Dispatch) -> Dispatch:
        return OffloadingDispatch(dispatch, self._experts)

    def _experts(self, held: Sequence[int], load: Load, gemm: Gemm) -> Experts:
        kept = self._plan.resident(len(held))
        resident = gemm.experts(load(held[:kept])) if kept else None
        if not kept:
            gemm.experts(load(held[:1]))  # What a backend cannot run is refused at start-up.

        def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
            if resident:
                outputs = resident(x, expert_ids.masked_fill(expert_ids >= kept, -1), weights)
            else:
                outputs = x.new_empty(*expert_ids.shape, x.shape[1])
            for expert in expert_ids[expert_ids >= kept].unique().tolist():
                # One at a time, with the rows and the order that it would have in a whole stack.
                tokens, slots = torch.nonzero(expert_ids == expert, as_tuple=True)
                alone = gemm.experts(load(held[expert : expert + 1]))
                ids = expert_ids.new_zeros(len(tokens), 1)
                outputs[tokens, slots] = alone(x[tokens], ids, weights[tokens, slots, None])[:, 0]
                self._fetched += 1
            return outputs

        # New weights come with another `load`, so they replace this operation.
        tensors = resident.tensors if isinstance(resident, Rewritable) else ()
        return Rewritable(run, tensors, kernel=object())
