"""Holds a loaded model against transformers' own forward pass, on a short prompt."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from deepinfer_core.api import Batch, BuildContext, Model, PromptChunk, TensorSpec
from deepinfer_transformers.definition import (
    Definition,
    Unsupported,
    compute_buffers,
    put,
    stored_tensors,
)

PROMPT_TOKENS = 24
# Errors are shares of the spread of a position's logits. Rounding in float32 gives about 1e-6.
TOLERANCE = 1e-3
# In a narrower type, our error may be this many times that of transformers in that type.
ROUNDING_ALLOWANCE = 4
# A loop over the experts reads the same two stacks again and again.
KEPT_TENSORS = 2


class ForwardCheck:
    """Make it before the weights are loaded, while the device has room for its own copies."""

    def __init__(
        self,
        definition: Definition,
        context: BuildContext,
        manifest: Mapping[str, TensorSpec],
        vocab_size: int,
    ) -> None:
        length, generator = min(PROMPT_TOKENS, context.max_model_len), torch.Generator()
        prompt = torch.randint(vocab_size, [length], generator=generator.manual_seed(0))
        self._prompt = prompt.to(context.platform.device)

        def their_logits(dtype: torch.dtype) -> Tensor:
            model = definition.skeleton(dtype, "eager")
            compute_buffers(model, context.platform.device)
            with _ReadOnUse(model, context, manifest):
                output = model(input_ids=self._prompt[None], use_cache=False, return_dict=True)
            logits: Tensor = output.logits[0]
            return logits.float()

        self._expected, self._allowed = their_logits(torch.float32), TOLERANCE
        if context.dtype != torch.float32:
            self._allowed += ROUNDING_ALLOWANCE * self._error(their_logits(context.dtype))

    def run(self, model: Model) -> None:
        """The prompt goes in two chunks, so that the second reads the KV cache."""
        length, device = len(self._prompt), self._prompt.device
        pages = 2 + length // model.page_size
        state = {
            name: torch.zeros(pages, *spec.shape, dtype=spec.dtype, device=device)
            for name, spec in model.state.items()
        }
        logits = [
            model.logits(model.forward(self._batch(start, end, state, model.page_size)).final)
            for start, end in ((0, length // 2), (length // 2, length))
        ]
        error = self._error(torch.cat(logits))
        if not error <= self._allowed:
            raise Unsupported(
                "gives other logits here than in transformers' own forward pass, by"
                f" {error:.1%} of their spread, where rounding explains {self._allowed:.1%}"
            )

    def _error(self, logits: Tensor) -> float:
        """The median, because rounding alone can send a token to another expert."""
        errors = (logits - self._expected).std(dim=1) / self._expected.std(dim=1).clamp(min=1e-6)
        return float(errors.median())

    def _batch(self, start: int, end: int, state: Mapping[str, Tensor], page_size: int) -> Batch:
        """Row 0 and page 0 belong to padding."""
        prompt, new = self._prompt, self._prompt.new_tensor
        positions, pages = new(range(start, end)), new(range(1, 2 + len(prompt) // page_size))
        return Batch(
            token_ids=prompt[start:end],
            positions=positions,
            token_rows=torch.ones_like(positions),
            slots=positions + page_size,
            rows=new([1]),
            query_starts=new([0, end - start]),
            seq_lens=new([end]),
            page_table=pages.int().repeat(2, 1),
            history=prompt.int().repeat(2, 1),
            state=state,
            num_decodes=0,
            num_decode_tokens=0,
            chunks=(PromptChunk(start, end - start, horizon=0, prompt_length=len(prompt)),),
            max_seq_len=end,
        )


class _ReadOnUse(TorchFunctionMode):
    """Reads each weight of a model on the meta device when it is used, and keeps next to none."""

    def __init__(
        self, model: Any, context: BuildContext, manifest: Mapping[str, TensorSpec]
    ) -> None:
        super().__init__()
        self._device = context.platform.device
        self._read = lru_cache(KEPT_TENSORS)(context.weights.load)
        self._sources = {name: [name] for name in manifest}
        for name, spec in manifest.items():
            if spec.of_experts:
                self._sources.setdefault(spec.also[0].name, []).append(name)
        # A head that is tied in the config may yet be stored with other values.
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name in manifest and manifest[name].tied_to:
                put(model, name, torch.empty_like(tensor))
        self._names = {id(tensor): name for name, tensor in stored_tensors(model).items()}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Tensor, self._real, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _real(self, tensor: Tensor) -> Tensor:
        if (name := self._names.get(id(tensor))) is None:
            return tensor
        if name not in self._sources:  # Only its type or its shape is asked for.
            return tensor.new_zeros((), device=self._device).expand(tensor.shape)
        return self._read(*self._sources[name], dtype=tensor.dtype).view(tensor.shape)
