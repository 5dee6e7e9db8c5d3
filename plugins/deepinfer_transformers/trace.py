"""Learns what a model does, from one pass on the meta device.

That needs no weights, so a model is refused before they are downloaded. It also shows what no
short prompt would, such as a window.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionMaskInterface, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from deepinfer_transformers.attention import AttentionCall, attending_with, register
from deepinfer_transformers.definition import Definition, Unsupported, stored_tensors
from deepinfer_transformers.layers import check_experts, is_experts, is_gated_mlp, rms_norm_form
from deepinfer_transformers.self_attention import has_usual_parts, usual_form

TRACING = register("deepinfer_trace")
TOKENS = 3
DTYPE = torch.bfloat16  # Any but float32, to show what the model keeps in that type.

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
# What attention may be passed, and need not read.
HARMLESS = {
    *("cache_position", "dropout", "is_causal", "output_attentions", "output_hidden_states"),
    *("output_router_logits", "position_ids", "return_dict", "use_cache", "logits_to_keep"),
}
HONOURED = {"s_aux", "scaling", "sliding_window", "softcap"}
ODD_WINDOW = "local attention that is no sliding window"
READS_VALUES = {"__bool__", "__float__", "__index__", "__int__", "item", "nonzero", "tolist"}
UPLOADS = {"as_tensor", "from_numpy", "new_tensor", "tensor"}


@dataclass
class Trace:
    """Modules and tensors are given by their names in the model."""

    vocab_size: int = 0
    body: str = ""
    """The model without its head."""
    body_output: Callable[..., Any] = dict
    attentions: list[AttentionCall] = field(default_factory=list)
    linears: set[str] = field(default_factory=set)
    mlps: set[str] = field(default_factory=set)
    norms: dict[str, tuple[float, int]] = field(default_factory=dict)
    """Each RMS norm's `eps`, and what it adds to its weight."""
    usual_attentions: dict[str, tuple[float, int] | None] = field(default_factory=dict)
    """The same, for the norms of their heads."""
    experts: dict[str, int] = field(default_factory=dict)
    """How many each token picks."""
    tensors: set[str] = field(default_factory=set)
    """Those that the model's own code computes with."""
    limits: dict[str, int] = field(default_factory=dict)
    """What is not supported, and up to which length it makes no difference."""
    capturable: bool = True


@dataclass(frozen=True)
class _Mask:
    size: int | None
    sees: Callable[..., Tensor]

    def window(self) -> int | None:
        """Return `size`, if a query sees just that many of the last keys wherever it is."""
        if not (size := self.size):
            return None
        # The tracer must not take this for the model's code. A mask of chunks raises the error,
        # since it also reads a tensor on the meta device.
        with torch._C.DisableTorchFunction(), suppress(RuntimeError):
            queries = torch.tensor([[size], [size + size // 2], [2 * size]])
            ages, zero = torch.tensor([-1, 0, 1, size - 1, size]), torch.tensor(0)
            seen = self.sees(zero, zero, queries, queries - ages)
            return size if (seen == ((ages >= 0) & (ages < size))).all() else None
        return None


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(local_size, mask_function)


AttentionMaskInterface.register(TRACING, _mask)


def trace(definition: Definition) -> Trace:
    if odd := set(getattr(definition.text_config, "layer_types", None) or ()) - ATTENTION_LAYERS:
        raise Unsupported(f"has layers of the type {min(odd)}")
    model, found = definition.skeleton(DTYPE, TRACING), Trace()
    found.limits |= freeze_rope(model)
    tracer = _Tracer(model, found)

    token_ids = torch.zeros(TOKENS, 1, dtype=torch.int64, device="meta")
    inputs = {"position_ids": token_ids, "attention_mask": token_ids, "use_cache": False}
    with tracer, attending_with(tracer.attend):
        found.vocab_size = model(input_ids=token_ids, **inputs).logits.shape[-1]
    if not found.attentions:
        raise Unsupported("has attention code of its own, which cannot be replaced")
    for path in found.experts:
        check_experts(model.get_submodule(path))

    # A module whose weight is also used from outside it has to keep that weight.
    for path in [*found.linears, *found.mlps, *found.norms]:
        if any(name.startswith(f"{path}.") for name in found.tensors):
            found.linears.discard(path)
            found.mlps.discard(path)
            found.norms.pop(path, None)
            found.tensors |= {
                f"{path}.{n}" for n, _ in model.get_submodule(path).named_parameters()
            }
    return found


def freeze_rope(model: Any) -> dict[str, int]:
    """Keep RoPE's frequencies from changing with the length, and return up to where that is right.

    In transformers they depend on the longest sequence of a batch, and on earlier batches.
    """
    limits = {}
    for module in model.modules():
        types = getattr(module, "rope_type", None)
        by_layer = types if isinstance(types, dict) else {None: types}
        for layer_type, kind in by_layer.items():
            if not (isinstance(kind, str) and (kind == "longrope" or "dynamic" in kind)):
                continue
            if kind == "longrope":
                parameters = module.config.rope_parameters
                original = parameters.get(layer_type, parameters)[
                    "original_max_position_embeddings"
                ]
                limits["longrope's long_factor"] = original
            else:
                limits["dynamic RoPE"] = module.config.max_position_embeddings
            # Only the hook that updates the frequencies reads this in a forward pass.
            frozen = module.rope_type | {layer_type: "default"} if layer_type else "default"
            module.rope_type = frozen
    return limits


class _Tracer(TorchFunctionMode):
    """Watches every torch function, and stands in for the modules that we have layers for."""

    def __init__(self, model: Any, found: Trace) -> None:
        super().__init__()
        self._found = found
        self._names = {id(tensor): name for name, tensor in stored_tensors(model).items()}
        for path, module in model.named_modules():
            if type(module) in (nn.Linear, Conv1D):
                is_head = module is model.get_output_embeddings() and module.bias is None
                if is_head or all(self._owns(path, *each) for each in module.named_parameters()):
                    module.forward = partial(self._linear, path, module)
            elif is_gated_mlp(module):
                if all(self._owns(path, *each) for each in module.named_parameters()):
                    module.forward = partial(self._mlp, path, module)
            elif has_usual_parts(module):
                if all(self._owns(path, *each) for each in module.named_parameters()):
                    module.forward = partial(self._attention, path, module)
            elif is_experts(module):
                module.forward = partial(self._experts, path, module)
            elif form := rms_norm_form(module):
                module.forward = partial(self._norm, path, module, form)
            elif isinstance(module, PreTrainedModel) and path:
                module.register_forward_hook(partial(self._body, path))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, given = getattr(func, "__name__", ""), tree_leaves((args, kwargs))
        if name in READS_VALUES and args[0].is_meta:
            raise Unsupported("branches on the values of its tensors")
        if name.startswith("conv"):
            raise Unsupported("has a convolution over the tokens")
        result = func(*args, **kwargs or {})

        if name == "arange" and result.numel() == 1:
            raise Unsupported("counts positions by itself, instead of reading position_ids")
        if name in UPLOADS or (name == "__getitem__" and _has_list(args[1])):
            self._found.capturable = False
        if any(isinstance(each, Tensor) for each in tree_leaves(result)):
            self._found.tensors |= {self._names[id(t)] for t in given if id(t) in self._names}
        return result

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Mapping[str, Any]
    ) -> Tensor:
        for option, setting in options.items():
            if setting is not None and option not in HARMLESS | HONOURED:
                raise Unsupported(f"has {option} in its attention")
        if not isinstance(mask, _Mask | None):
            raise Unsupported("makes an attention mask of its own")
        if (len(query), query.shape[2], key.shape[2]) != (TOKENS, 1, 1):
            raise Unsupported("attends to more than its tokens")

        window, limits = mask.window() if mask else None, self._found.limits
        # The mask may be of chunks, or transformers' attention functions may disagree.
        for size in (mask.size if mask else None, options.get("sliding_window")):
            if size and size != window:
                limits[ODD_WINDOW] = min(size, limits.get(ODD_WINDOW, size))
        if sinks := self._names.get(id(options.get("s_aux"))):
            self._found.tensors.add(sinks)
        call = AttentionCall.of(query, key, value, window, options)
        self._found.attentions.append(call)
        return query.new_empty(TOKENS, 1, call.num_heads, call.value_dim)

    def _owns(self, path: str, name: str, parameter: Tensor) -> bool:
        return self._names[id(parameter)] == f"{path}.{name}"

    def _linear(self, path: str, module: Any, x: Tensor) -> Any:
        width = module.nf if isinstance(module, Conv1D) else module.out_features
        if {x.dtype, module.weight.dtype} != {DTYPE} or width == 1:
            return type(module).forward(module, x)
        self._found.linears.add(path)
        return x.new_empty(*x.shape[:-1], width)

    def _mlp(self, path: str, module: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or {t.dtype for t in (*args, *module.parameters())} != {DTYPE}:
            return type(module).forward(module, *args, **kwargs)
        if module.down_proj.out_features != args[0].shape[-1]:
            return type(module).forward(module, *args)
        self._found.mlps.add(path)
        return torch.empty_like(args[0])

    def _attention(self, path: str, module: Any, *args: Any, **kwargs: Any) -> Any:
        x, form = kwargs.get("hidden_states"), None
        # Through anything else it could pass state on to another layer.
        others = (value for key, value in kwargs.items() if key != "position_embeddings")
        plain = all(isinstance(value, Tensor | _Mask | int | None) for value in others)
        if plain and not args and x is not None and x.shape[:-1] == (TOKENS, 1):
            # Hundreds of definitions can fail on the samples in ways of their own.
            with torch._C.DisableTorchFunction(), suppress(Exception):
                if {each.dtype for each in (x, *module.parameters())} == {DTYPE}:
                    form = usual_form(module, kwargs)
        if form is None:
            return type(module).forward(module, *args, **kwargs)
        self.attend(*form.attended)
        if form.rotary_dim < module.head_dim:
            calls = self._found.attentions
            calls[-1] = calls[-1]._replace(rotary_dim=form.rotary_dim)
        self._found.usual_attentions[path] = form.norm
        heads = torch.empty(TOKENS, 1, module.o_proj.in_features, dtype=DTYPE, device="meta")
        return module.o_proj(heads), None

    def _norm(self, path: str, module: Any, form: tuple[float, int], *args: Any) -> Any:
        x, weight = args[0], module.weight
        if len(args) > 1 or {x.dtype, weight.dtype} != {DTYPE} or x.shape[-1:] != weight.shape:
            return type(module).forward(module, *args)
        self._found.norms[path] = form
        return torch.empty_like(x)

    def _experts(self, path: str, module: Any, x: Tensor, ids: Tensor, _: Tensor) -> Tensor:
        self._found.experts[path] = ids.shape[-1]
        return torch.empty_like(x)

    def _body(self, path: str, module: Any, args: Any, output: Any) -> None:
        """Of models within models, the outermost is the last to return."""
        self._found.body, self._found.body_output = path, type(output)


def _has_list(index: Any) -> bool:
    return any(isinstance(each, list) for each in (index if isinstance(index, tuple) else [index]))
