"""Where a checkpoint holds a model's tensors.

transformers renames some as it loads them, and stacks the experts. Saving undoes that, so what it
would save tells the names.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from deepinfer_core.api import TensorPart, TensorSpec
from deepinfer_core.layers import ExpertMatrices
from deepinfer_transformers.definition import Unsupported

# Older releases of transformers saved their causal masks and positions.
CONSTANTS = r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$|\.position_ids$"


class Names:
    def __init__(self, model: Any, experts: Collection[str]) -> None:
        self._model = model
        self._saved_stacks: dict[str, str] = {}
        stacks = {f"{path}.{each}" for path in experts for each in ("gate_up_proj", "down_proj")}
        # A view for each name, since tied names have one tensor.
        views = {n: t.detach() for n, t in model.state_dict().items() if n not in stacks}
        saved = {id(view): name for name, view in revert_weight_conversion(model, views).items()}
        self._saved = {name: saved.get(id(view)) for name, view in views.items()}
        """None for a tensor that is not only renamed, but rearranged."""

    def locate(self, name: str, spec: TensorSpec) -> TensorSpec:
        """Return a spec that knows the other places where this tensor may be."""
        if (saved := self._saved.get(name, name)) is None:
            raise Unsupported(f"rearranges {name} as it loads")
        places = [TensorPart(each, spec.shape) for each in (name, saved)] + list(spec.also)
        stacks = self._saved_stacks
        places += [replace(p, name=stacks[p.name]) for p in spec.also if p.name in stacks]
        # A model without its head is saved without its prefix.
        prefix = f"{self._model.base_model_prefix}."
        places += [replace(place, name=place.name.removeprefix(prefix)) for place in places]
        return replace(spec, also=tuple(dict.fromkeys(p for p in places if p.name != name)))

    def unread(self, read: Collection[str]) -> re.Pattern[str]:
        """Match the stored tensors that cannot change an answer, such as an image encoder's."""
        model = self._model
        idle = {
            each
            for name, saved in self._saved.items()
            if name not in read
            for each in (name, saved)
        }
        idle |= {name for name, _ in model.named_buffers() if name not in self._saved}
        idle |= {name.removeprefix(f"{model.base_model_prefix}.") for name in idle if name}
        patterns = [f"^{re.escape(name)}$" for name in idle if name]
        declared = model._keys_to_ignore_on_load_unexpected or ()
        return re.compile("|".join([CONSTANTS, *declared, *patterns]))

    def experts(self, path: str) -> tuple[ExpertMatrices, ExpertMatrices]:
        count, width, inner = self._model.get_submodule(path).down_proj.shape
        gate_up, down = f"{path}.gate_up_proj", f"{path}.down_proj"
        (gate, up), [out] = self._matrices(gate_up, count, 2), self._matrices(down, count, 1)
        return (
            ExpertMatrices(count, width, {gate: inner, up: inner}, stacked=gate_up),
            ExpertMatrices(count, inner, {out: width}, stacked=down),
        )

    def _matrices(self, name: str, count: int, parts: int) -> list[str]:
        """Return the saved name of each part of a stack, with `{}` in place of the expert."""
        stack = torch.arange(count * parts * 6, device="cpu").view(count, parts * 2, 3)
        saved = revert_weight_conversion(self._model, {name: stack})
        if len(saved) == 1 and next(iter(saved.values())).equal(stack):
            [self._saved_stacks[name]] = saved
            return [f"{name}.{{}}.{part}" for part in range(parts)]  # It is only ever stacked.

        def template(part: int) -> str:
            pieces = stack.chunk(parts, dim=1)[part]
            last = next((key for key, value in saved.items() if value.equal(pieces[-1])), "")
            before, _, after = last.removesuffix(".weight").rpartition(f".{count - 1}.")
            found = f"{before}.{{}}.{after}"
            for expert, piece in enumerate(pieces):
                value = saved.get(f"{found.format(expert)}.weight")
                if value is None or not value.equal(piece):
                    raise Unsupported(f"rearranges {name} as it loads")
            return found

        return [template(part) for part in range(parts)]
