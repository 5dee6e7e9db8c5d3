"""Attention modules of the usual form, which run as one product and one pass over its result.

In any other module, PyTorch's own operations apply the norms and RoPE, in about ten passes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepinfer_core.api import Rotary
from deepinfer_core.layers import Linear, Module, RMSNorm
from deepinfer_transformers.attention import HEAD_ALIGNMENT, attending_with, current_step
from deepinfer_transformers.layers import rms_norm_form, same, samples, with_weight

PROJECTIONS, NORMS = ("q_proj", "k_proj", "v_proj"), ("q_norm", "k_norm")


class Form(NamedTuple):
    rotary_dim: int
    norm: tuple[float, int] | None
    """As `rms_norm_form` gives it, for the norms of the query and key heads."""
    attended: tuple[Any, ...]
    """What the module passed to its attention function."""


def has_usual_parts(module: Any) -> bool:
    """Whether it has four projections, perhaps two norms for its heads, and no other weight."""
    children, linears = dict(module.named_children()), (*PROJECTIONS, "o_proj")
    if any(type(children.get(name)) is not nn.Linear for name in linears):
        return False
    size, owners = getattr(module, "head_dim", None), {n.split(".")[0] for n in module.state_dict()}
    if not isinstance(size, int) or size % HEAD_ALIGNMENT:
        return False
    if len({children[name].bias is None for name in PROJECTIONS}) > 1:
        return False
    if owners != {*linears, *NORMS}:
        return owners == set(linears)
    first, second = (rms_norm_form(children[name]) for name in NORMS)
    return first == second is not None and all(len(children[n].weight) == size for n in NORMS)


def usual_form(module: Any, arguments: Mapping[str, Any]) -> Form | None:
    """Run a module that `has_usual_parts` on samples, and return its form if it is the usual one.

    Positions stay on the meta device, so a module that computes with them does not pass.
    """
    size, rotary_dim = module.head_dim, arguments["position_embeddings"][0].shape[-1]
    x, half = samples(2 * size)[:, None], rotary_dim // 2
    angles = torch.cat([x[1:2, :, :half] + x.new_tensor(range(len(x)))[:, None, None]] * 2, dim=2)
    cos, sin = angles.cos(), angles.sin()

    twin, expected = copy(module), []
    twin._modules = dict(module._modules, o_proj=torch.neg)
    norm = rms_norm_form(module.q_norm) if "q_norm.weight" in module.state_dict() else None
    for index, name in enumerate(PROJECTIONS):
        picks = (torch.arange(getattr(module, name).out_features) * 3 + index) % (2 * size - 1)
        twin._modules[name] = project = partial(torch.index_select, dim=2, index=picks)
        heads = project(x).view(len(x), -1, 1, size)
        if norm and name != "v_proj":
            gain = x[1, 0, index : index + size]
            twin._modules[NORMS[index]] = with_weight(getattr(module, NORMS[index]), gain).forward
            heads = twin._modules[NORMS[index]](heads)
        expected.append(heads if name == "v_proj" else _rotated(heads, cos[:, None], sin[:, None]))

    calls: list[tuple[Any, ...]] = []

    def attend(query: Tensor, *others: Any) -> Tensor:
        calls.append((query, *others))
        return query.transpose(1, 2).flip(3)

    with attending_with(attend):
        given = {**arguments, "hidden_states": x, "position_embeddings": (cos, sin)}
        output, _ = type(module).forward(twin, **given)
    [attended] = calls
    usual = all(map(same, attended, expected)) and attended[-1].get("s_aux") is None
    usual = usual and same(output, -attended[0].transpose(1, 2).flip(3).flatten(2))
    return Form(rotary_dim, norm, attended) if usual and 0 < 2 * half == rotary_dim else None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned, rest = heads.tensor_split([cos.shape[-1]], dim=-1)
    low, high = turned.chunk(2, dim=-1)
    return torch.cat([turned * cos + torch.cat([-high, low], dim=-1) * sin, rest], dim=-1)


class UsualAttention(Module):
    """All of such a module but `o_proj`, which is a layer of its own."""

    def __init__(self, path: str, module: Any, norm: tuple[float, int] | None) -> None:
        widths = {f"{path}.{name}": getattr(module, name).out_features for name in PROJECTIONS}
        self.qkv = Linear(module.q_proj.in_features, widths, bias=module.q_proj.bias is not None)
        self.norms = [
            RMSNorm(f"{path}.{name}", module.head_dim, norm[0], offset=norm[1])
            for name in NORMS
            if norm
        ]

    def __call__(
        self,
        o_proj: Callable[[Tensor], Tensor],
        /,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        **_: Any,
    ) -> tuple[Tensor, None]:
        step = current_step()
        # A backend may read the table before the product has ended, so it is made first.
        rotary = Rotary(step.rope_table(*position_embeddings))
        if self.norms:
            query, key = self.norms
            rotary = Rotary(rotary.table, query.data, key.data, query.eps)
        heads = step.attend(self.qkv(hidden_states[:, 0].contiguous()), rotary)
        return o_proj(heads.flatten(1)[:, None]), None
