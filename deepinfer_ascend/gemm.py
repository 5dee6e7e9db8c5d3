"""Products with plain weights, and experts."""

from __future__ import annotations

import torch
import torch_npu
from torch import Tensor

from deepinfer_core.api import Experts, Layer, MlpWeights, MovableExperts, Rewritable, Weight
from deepinfer_core.reference import ReferenceGemm


class NpuGemm(ReferenceGemm):
    def linear(
        self, weight: Weight, *, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
    ) -> Layer:
        def run(x: Tensor) -> Tensor:
            if out_dtype in (None, x.dtype):
                return torch.nn.functional.linear(x, weight.data, bias)
            y = torch.mm(x, weight.data.T, out_dtype=torch.float32)
            return (y if bias is None else y + bias).to(out_dtype)

        return Rewritable(run, (weight.data, bias))

    def mlp_halves(self, weights: MlpWeights) -> tuple[Layer, Layer]:
        gate_up, width = self.linear(weights.gate_up), weights.gate_up.shape[0] // 2

        def activate(x: Tensor) -> Tensor:
            return torch_npu.npu_swiglu(gate_up(x)) if len(x) else x.new_empty(0, width)

        return Rewritable.of(activate, gate_up), self.linear(weights.down)

    def experts(self, weights: MlpWeights) -> Experts:
        gate_up, down = weights.gate_up.data, weights.down.data
        count = len(down)

        def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
            # Picks of -1 go to one more expert, which is not among the active ones.
            rows, places, sizes, _ = torch_npu.npu_moe_init_routing_v2(
                x.contiguous(),
                expert_ids.masked_fill(expert_ids < 0, count).contiguous(),
                expert_num=count + 1,
                active_expert_range=[0, count],
                expert_tokens_num_flag=True,
                expert_tokens_num_type=1,  # Counts.
                row_idx_type=0,  # For each pick its row, or -1.
            )
            ends = sizes.cumsum(0)
            outputs = _grouped(torch_npu.npu_swiglu(_grouped(rows, gate_up, ends)), down, ends)
            picked = outputs.index_select(0, places.clamp(min=0)).view(*expert_ids.shape, -1)
            # With plain weights, it differs only in rounding to weigh after the last product.
            return (picked * weights[..., None]).to(x.dtype)

        return Rewritable(run, (gate_up, down))

    def movable_experts(self, weights: MlpWeights) -> MovableExperts:
        return MovableExperts(self.experts(weights), (weights.gate_up.data, weights.down.data))


def _grouped(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """Multiply the rows up to each of `ends` by the transpose of that expert's matrix."""
    product: Tensor = torch_npu.npu_grouped_matmul(
        [rows], [stack.mT], group_list=ends, group_list_type=0, group_type=0, split_item=2
    )[0]
    return product
