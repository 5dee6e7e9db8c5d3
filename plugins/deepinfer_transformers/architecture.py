"""What the engine is told of such a model, and what is refused before any weights are read."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import transformers

from deepinfer_core.api import BuildContext, Cost, Settings, SettingsError, TensorSpec, Work
from deepinfer_core.layers import CausalLM, LayeredArchitecture
from deepinfer_transformers.check import ForwardCheck
from deepinfer_transformers.definition import Definition, Unsupported, refusing
from deepinfer_transformers.model import TransformersModel
from deepinfer_transformers.names import Names
from deepinfer_transformers.trace import DTYPE, Trace, trace

log = logging.getLogger("deepinfer")


class TransformersArchitecture(LayeredArchitecture):
    # The bits of PyTorch's own reductions and activations depend on the size of the batch.
    batch_invariant = False

    def __init__(self, name: str, config: Mapping[str, Any], settings: Settings) -> None:
        with refusing(name):
            if config.get("quantization_config"):
                raise Unsupported("is quantised, which needs a native family")
            self._definition = definition = Definition(name, config)
            traced, skeleton = trace(definition), definition.skeleton(DTYPE, "eager")
            names = Names(skeleton, traced.experts)
            super().__init__(partial(TransformersModel, definition, traced, skeleton, names))
            self._check_settings(traced, settings)
            listed = self.layers.tensors()
            self._manifest = {each: names.locate(each, spec) for each, spec in listed.items()}
            self._unread = names.unread(listed)

    def tensors(self) -> Mapping[str, TensorSpec]:
        return self._manifest

    def ignores(self, tensor: str) -> bool:
        return bool(self._unread.search(tensor))

    def cost(self, work: Work) -> Cost | None:  # type: ignore[override]
        """What the model's own code does is not counted, so no limit is known."""
        return None

    def build(self, context: BuildContext) -> CausalLM:
        name = self._definition.name
        if context.max_model_len > self.max_positions:  # It drafts for a model with more.
            raise SettingsError(
                f"the draft model, a {name}, has only {self.max_positions:,} positions; set"
                f" max_model_len to {self.max_positions} or less"
            )
        log.info("%s runs from its definition in transformers %s", name, transformers.__version__)
        if context.settings.load_format == "dummy":
            return super().build(context)
        with refusing(name):
            check = ForwardCheck(self._definition, context, self._manifest, self.vocab_size)
            check.run(model := super().build(context))
        return model

    def _check_settings(self, traced: Trace, settings: Settings) -> None:
        length = min(settings.max_model_len or self.max_positions, self.max_positions)
        for feature, limit in sorted(traced.limits.items(), key=lambda pair: pair[1]):
            if length > limit:
                raise Unsupported(
                    f"has {feature}, which applies after {limit:,} tokens; set max_model_len to"
                    f" {limit} or less"
                )
        # The check at start-up could not tell their rounding from a fault.
        if settings.quantization or settings.kv_cache_dtype == "fp8":
            key = "quantization" if settings.quantization else "kv_cache_dtype"
            raise Unsupported(f"needs a native family for {key}")
        if settings.context_parallel_size > 1:
            raise Unsupported("needs a native family for context_parallel_size")
        if traced.experts and settings.data_parallel_size * settings.tensor_parallel_size > 1:
            raise Unsupported("has experts, which need a native family to spread over ranks")
