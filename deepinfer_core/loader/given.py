"""Weights that a trainer hands over as tensors, under any name that a checkpoint may use."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from deepinfer_core.api import TensorPart, TensorSpec
from deepinfer_core.api.errors import nearest
from deepinfer_core.loader import names
from deepinfer_core.loader.shards import FLOATS
from deepinfer_core.loader.weights import TORCH_TYPES, WeightSource

_AS_BYTES = (torch.float8_e4m3fn, torch.float8_e8m0fnu)


def named_tensors(source: Iterable[object]) -> Iterator[tuple[str, Tensor]]:
    """Yield the pairs of a state dict, or of an iterable that should hold such pairs."""
    for pair in source.items() if isinstance(source, Mapping) else source:
        match pair:
            case (str(name), Tensor() as tensor):
                if hasattr(tensor, "full_tensor"):  # To gather it takes all the trainer's ranks.
                    raise ValueError(f"tensor {name} is sharded: give its full_tensor()")
                if tensor.is_meta:
                    raise ValueError(f"tensor {name} has no values: it is on the meta device")
                yield name, tensor.detach()
            case (str(name), _) if names.is_inert(name):
                pass
            case _:
                raise TypeError("give a folder, a state dict, or pairs of a name and a tensor")


class GivenWeights(WeightSource):
    """Serves the tensors that have come so far. Whoever reads one takes it out of `tensors`."""

    def __init__(
        self,
        specs: Mapping[str, TensorSpec],
        device: torch.device,
        dtype: torch.dtype,
        ignores: Callable[[str], bool],
    ) -> None:
        super().__init__(specs, device, dtype)
        self.tensors: dict[str, Tensor] = {}
        self._ignores = ignores
        self._parts: dict[str, list[tuple[str, TensorPart]]] = defaultdict(list)
        for name, spec in specs.items():
            for part in (TensorPart(name, spec.shape), *spec.also):
                self._parts[names.unwrap(part.name)].append((name, part))

    def split(self, name: str, tensor: Tensor, *, copy: bool) -> dict[str, Tensor]:
        """Return the model's tensors that a trainer's holds, or raise `ValueError`."""
        plain = names.unwrap(name)
        parts = self._parts.get(plain) or self._parts.get(names.BODY + plain)
        if not parts:
            if names.is_inert(name) or self._ignores(plain):
                return {}
            raise ValueError(f"the model has no tensor {name}; {self._advice(plain)}")

        first, whole = parts[0]
        spec = self._specs[first]
        if tuple(tensor.shape) not in (whole.shape, *spec.other_shapes):
            raise ValueError(
                f"tensor {name} has shape {list(tensor.shape)}, not {list(whole.shape)}"
            )
        allowed = [spec.dtype] if spec.dtype else FLOATS
        stored = tensor.view(torch.uint8) if tensor.dtype in _AS_BYTES else tensor
        if stored.dtype not in [TORCH_TYPES[each] for each in allowed]:
            raise ValueError(f"tensor {name} has type {tensor.dtype}, not {' or '.join(allowed)}")

        if copy or spec.on_host:  # A layer keeps the very tensor that `map` returns.
            stored = stored.to("cpu" if spec.on_host else self._device, copy=True)
        flat, shapes = stored.reshape(-1), [self._specs[listed].shape for listed, _ in parts]
        return {
            listed: flat[part.start : part.start + math.prod(shape)].view(shape)
            for (listed, part), shape in zip(parts, shapes, strict=True)
        }

    def map(self, name: str) -> Tensor:
        return self.tensors[name]

    def _fill(self, name: str, out: Tensor) -> None:
        out.copy_(self.tensors[name].reshape(-1).to(out.device))

    def _advice(self, name: str) -> str:
        if name.startswith("base_model.") or ".lora_" in name:
            return "merge an adapter into its base, or save it and give its folder"
        return nearest(name, self._parts).partition(",")[0]
