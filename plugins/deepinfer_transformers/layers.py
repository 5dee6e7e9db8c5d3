"""Our layers for transformers' modules, and the tests of whether one may take a module's place."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate
from transformers.pytorch_utils import Conv1D

from deepinfer_core.api import TensorSpec, Weight, Weights
from deepinfer_core.layers import Linear, Plain
from deepinfer_transformers.definition import Unsupported

# From where `eps` decides the result, to where a clamp would.
MAGNITUDES = (1e-4, 1.0, 1e4)
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Transposed(Plain):
    """GPT-2 stores a matrix as [in, out]."""

    def tensors(self, name: str, shape: tuple[int, ...]) -> Mapping[str, TensorSpec]:
        return {f"{name}.weight": TensorSpec(shape[::-1], transposed=True)}

    def load(self, names: Sequence[str], weights: Weights, dtype: torch.dtype) -> Weight:
        weight = super().load(names, weights, dtype)
        return replace(weight, data=weight.data.T.contiguous())


def linear(path: str, module: Any) -> Linear:
    if isinstance(module, Conv1D):
        return Linear(module.nx, {path: module.nf}, bias=True, format=Transposed())
    return Linear(module.in_features, {path: module.out_features}, bias=module.bias is not None)


def rms_norm_form(module: Any) -> tuple[float, int] | None:
    """If a module computes an RMS norm, return its `eps` and what it adds to its weight."""
    if "RMSNorm" not in type(module).__name__:
        return None
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not eps or list(module.state_dict()) != ["weight"] or module.weight.ndim != 1:
        return None
    x = samples(len(module.weight))
    weight = x[1].flip(0)
    try:
        got = with_weight(module, weight).forward(x)
    except (TypeError, RuntimeError):  # It takes a gate too, or another shape.
        return None
    normalised = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    shifts = (shift for shift in (0, 1) if same(got, normalised * (shift + weight)))
    return next(((eps, shift) for shift in shifts), None)


def with_weight(module: Any, weight: Tensor) -> Any:
    """Return a copy that runs its class's own `forward`."""
    twin = copy(module)
    vars(twin).pop("forward", None)
    twin._parameters = {"weight": nn.Parameter(weight, requires_grad=False)}
    return twin


def is_gated_mlp(module: Any) -> bool:
    """Whether it computes down(silu(gate x) * up x), without biases."""
    children = dict(module.named_children())
    if any(type(children.get(name)) is not nn.Linear for name in PROJECTIONS):
        return False
    if set(module.state_dict()) != {f"{name}.weight" for name in PROJECTIONS}:
        return False
    x, twin = samples(64), copy(module)
    gate, up, down = (partial(torch.roll, shifts=shift, dims=1) for shift in (1, 2, 3))
    twin._modules = children | dict(zip(PROJECTIONS, (gate, up, down), strict=True))
    try:
        return same(twin.forward(x), down(nn.functional.silu(gate(x)) * up(x)))
    except (AttributeError, TypeError, RuntimeError):  # It takes more, or reads the weights.
        return False


def is_experts(module: Any) -> bool:
    """Whether it has transformers' common form: the weights of all experts, stacked."""
    return hasattr(module, "is_concatenated")


def check_experts(module: Any) -> None:
    names = sorted(module.state_dict())
    if names != ["down_proj", "gate_up_proj"] or module.is_transposed or not module.is_concatenated:
        raise Unsupported("has experts with biases, norms or another layout")
    x, plain_gate = samples(64), type(module)._apply_gate is _default_apply_gate
    if not (plain_gate and same(module.act_fn(x), nn.functional.silu(x))):
        raise Unsupported("has experts whose activation is not plain SwiGLU")


def by_rows(layer: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Let a layer that takes [rows, channels] take any leading axes."""
    return lambda x: layer(x.reshape(-1, x.shape[-1]).contiguous()).unflatten(0, x.shape[:-1])


def samples(width: int) -> Tensor:
    values = torch.randn(width, generator=torch.Generator().manual_seed(0), device="cpu")
    return torch.tensor(MAGNITUDES, device="cpu")[:, None] * values


def same(got: Any, expected: Tensor) -> bool:
    alike = isinstance(got, Tensor) and got.shape == expected.shape
    return alike and torch.allclose(got, expected, rtol=1e-5, atol=1e-6)
