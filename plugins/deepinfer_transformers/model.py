"""transformers' model, with our layers in place of its own where we have one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deepinfer_core.api import Batch, BuildContext, Hidden, StartupError
from deepinfer_core.layers import (
    CausalLM,
    Embedding,
    LMHead,
    Module,
    Parameter,
    RMSNorm,
    RoutedExperts,
    gated_mlp,
)
from deepinfer_transformers.attention import PAGED, PagedAttention, attending_with
from deepinfer_transformers.definition import (
    Definition,
    compute_buffers,
    put,
    stored_tensors,
)
from deepinfer_transformers.layers import by_rows, linear
from deepinfer_transformers.names import Names
from deepinfer_transformers.self_attention import UsualAttention
from deepinfer_transformers.trace import Trace, freeze_rope

DEFAULT_MAX_POSITIONS = 2048
INTEGERS = {torch.int64: "I64", torch.int32: "I32", torch.bool: "BOOL"}


class TransformersModel(CausalLM):
    """Our layers hold all the weights, so loading, updating and sleeping work as in any model."""

    def __init__(self, definition: Definition, trace: Trace, skeleton: Any, names: Names) -> None:
        """`skeleton` only tells the shapes. The model that runs is built with the weights."""
        self._definition, self._trace = definition, trace
        self.vocab_size, self.capturable = trace.vocab_size, trace.capturable
        positions = getattr(definition.text_config, "max_position_embeddings", None)
        self.max_positions = positions or DEFAULT_MAX_POSITIONS

        self.attention = PagedAttention(trace.attentions)
        self.parameters = {
            name: _parameter(name, tensor)
            for name, tensor in stored_tensors(skeleton).items()
            if name in trace.tensors
        }
        self.layers: dict[str, Module] = {}
        for path, module in skeleton.named_modules():
            if path in trace.linears:
                is_head = module is skeleton.get_output_embeddings() and module.bias is None
                self.layers[path] = self._head(path, skeleton) if is_head else linear(path, module)
            elif path in trace.mlps:
                self.layers[path] = gated_mlp(path, *module.down_proj.weight.shape)
            elif path in trace.norms:
                eps, shift = trace.norms[path]
                self.layers[path] = RMSNorm(path, len(module.weight), eps, offset=shift)
            elif path in trace.usual_attentions:
                self.layers[path] = UsualAttention(path, module, trace.usual_attentions[path])
            elif path in trace.experts:
                self.layers[path] = RoutedExperts(*names.experts(path), trace.experts[path])

    def bind(self, context: BuildContext) -> None:
        self.page_size = self.attention.page_size
        self.captures_prompts = self.attention.captures_prompts
        device = context.platform.device
        self._model = model = self._definition.skeleton(context.dtype, PAGED)
        compute_buffers(model, device)
        freeze_rope(model)

        first_names = {id(tensor): name for name, tensor in stored_tensors(model).items()}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if parameter := self.parameters.get(first_names[id(tensor)]):
                put(model, name, parameter.data)
            else:  # Its type, shape and device may still be asked for.
                put(model, name, tensor.new_zeros((), device=device).expand(tensor.shape))
        for path, layer in self.layers.items():
            module = model.get_submodule(path)
            module.forward = _as_forward(layer, module)

        # The engine asks for the logits of only some tokens, so the two halves are run apart.
        body = model.get_submodule(self._trace.body)
        self._body, body.forward = body.forward, partial(_skip_body, self._trace.body_output)

    def rebind(self, context: BuildContext) -> bool:
        return True

    def forward(self, batch: Batch, *, taps: Sequence[int] = ()) -> Hidden:
        if taps:
            raise StartupError("this drafter reads the model's layers, and needs a native family")
        with attending_with(self.attention.for_step(batch)):
            output = self._body(
                input_ids=batch.token_ids[:, None],
                position_ids=batch.positions[:, None],
                use_cache=False,
            )
        final = output[0][:, 0]
        return Hidden(final if batch.outputs is None else final[batch.outputs], (), batch)

    def embed(self, token_ids: Tensor) -> Tensor:
        vectors: Tensor = self._model.get_input_embeddings()(token_ids)
        return vectors

    def logits(self, hidden: Tensor) -> Tensor:
        output = self._model(inputs_embeds=hidden[:, None], use_cache=False, return_dict=True)
        logits: Tensor = output.logits[:, 0]
        return logits.float().contiguous()

    def _head(self, path: str, skeleton: Any) -> LMHead:
        weight, tied = skeleton.get_submodule(path).weight, None
        for name, tensor in stored_tensors(skeleton).items():
            if tensor is weight and name in self.parameters:
                tied = self.parameters[name] = Embedding(
                    name.removesuffix(".weight"), *weight.shape
                )
        return LMHead(path, *weight.shape, tied=tied)


def _parameter(name: str, tensor: Tensor) -> Parameter:
    if tensor.dtype in INTEGERS:
        return Parameter(name, *tensor.shape, stored=INTEGERS[tensor.dtype], dtype=tensor.dtype)
    wide = tensor.dtype == torch.float32
    return Parameter(name, *tensor.shape, dtype=torch.float32 if wide else None)


def _as_forward(layer: Any, module: Any) -> Callable[..., Any]:
    if isinstance(layer, UsualAttention):
        return partial(layer, module.o_proj)
    if isinstance(layer, RoutedExperts):
        return lambda x, ids, weights: layer(
            x.contiguous(), ids.int().contiguous(), weights.float().contiguous()
        )
    return by_rows(layer)


def _skip_body(output: Callable[..., Any], *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
    return output(last_hidden_state=inputs_embeds)
