"""Writes new weights into the layers, each as soon as all its tensors have come.

So a trainer that gathers its tensors one by one never needs room for a second model. A backend
keeps a layer's tensors joined, in a layout of its own, and cannot give one back. If an update
brings only some of them, the others come from the checkpoint, or from a copy on the host that an
earlier update of that kind has left.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from deepinfer_core.api import BuildContext, StartupError, TensorSpec, Weights
from deepinfer_core.layers import Module, Operation, Parameter
from deepinfer_core.loader.given import GivenWeights


class Updater:
    def __init__(
        self,
        model: Module,
        context: BuildContext,
        specs: Mapping[str, TensorSpec],
        ignores: Callable[[str], bool],
    ) -> None:
        self.invalid: set[str] = set()
        """The tensors that were dropped, or written by an update that has not completed."""
        self.in_place = True
        """False once an operation has been replaced, until someone has dropped the graphs."""
        self._model, self._context = model, context
        self._given = GivenWeights(specs, context.platform.device, context.dtype, ignores)
        self._pairs = [(name, spec.tied_to) for name, spec in specs.items() if spec.tied_to]
        self._tied = {name for pair in self._pairs for name in pair}

        self._reads = {module: module.reads() for module in model.loaded() if module.binds}
        self._readers: dict[str, list[Module]] = defaultdict(list)
        for module, names in self._reads.items():
            for name in names:
                self._readers[name].append(module)

        self._checkpoint = context.weights
        self._changed: set[str] = set()
        """The tensors whose values are no longer the checkpoint's."""
        self._kept: dict[str, Tensor] = {}
        self._awaited: dict[Module, set[str]] = {}
        """For each layer that the present update has reached, the tensors that are yet to come."""
        self._written: set[Module] = set()

    def load(self, weights: Weights) -> None:
        """Take every tensor from a checkpoint."""
        self.abandon()
        self.invalidate()
        self._changed, self._kept = set(self._readers), {}
        self.in_place &= self._model.reload(replace(self._context, weights=weights))
        self._checkpoint, self._changed, self.invalid = weights, set(), set()

    def add(self, name: str, tensor: Tensor, *, copy: bool) -> None:
        """Take one of a trainer's tensors. Without `copy` it must not change until `finish`."""
        for listed, values in self._given.split(name, tensor, copy=copy).items():
            for module in self._readers.get(listed, ()):
                awaited = self._awaited.setdefault(module, set(self._reads[module]))
                if listed not in awaited:
                    raise ValueError(f"tensor {name} comes twice in one update")
                awaited.remove(listed)
                self._given.tensors[listed] = values
                # Any other layer may derive something from its children, or from its twin.
                alone = isinstance(module, Operation | Parameter) and listed not in self._tied
                if alone and not awaited:
                    self._write(module)

    def finish(self) -> None:
        """Write the layers that have had to wait."""
        if not self._awaited:
            raise ValueError("the update has none of the model's tensors")
        tensors = self._given.tensors
        for pair in self._pairs:  # As in a checkpoint, one of the two serves as both.
            if one := next((name for name in pair if name in tensors), None):
                tensors |= {name: tensors[one] for name in pair if name not in tensors}

        reached = {module for name in tensors for module in self._readers[name]}
        for module in self._reads:
            derives = not isinstance(module, Operation | Parameter)
            follows = derives and not self._written.isdisjoint(module.modules())
            if (follows or module in reached) and module not in self._written:
                self._write_with_present(module)
        self.invalid.difference_update(*(self._reads[module] for module in self._written))
        self.abandon()

    def abandon(self) -> None:
        self._given.tensors.clear()
        self._awaited, self._written = {}, set()

    def invalidate(self) -> None:
        self.invalid = set(self._readers)

    def _write_with_present(self, module: Module) -> None:
        """Write a layer, with the present values of those tensors that have not come."""
        tensors, names = self._given.tensors, self._reads[module]
        new, absent = names & tensors.keys(), names - tensors.keys()
        kept = {name: self._kept[name] for name in absent & self._kept.keys()}
        if absent:
            kept |= {name: tensors[name].to("cpu", copy=True) for name in new}
        unchanged = absent - self._changed
        for name in sorted(absent):
            tensors[name] = kept[name] if name in kept else self._from_checkpoint(name, new)
        self._write(module)
        self._changed -= unchanged
        self._kept |= kept

    def _from_checkpoint(self, name: str, joined_with: set[str]) -> Tensor:
        if name not in self._changed:
            with suppress(StartupError, OSError):  # A trainer may have overwritten its folder.
                return self._checkpoint.map(name)
        raise ValueError(
            f"tensor {name} is kept joined with {min(joined_with, default='others')}, so it must"
            " come in the same update; to spread one over several calls, pass final=False"
        )

    def _write(self, module: Module) -> None:
        names = self._reads[module]
        self.invalid |= names
        self._changed |= names
        self.in_place &= module.rebind(replace(self._context, weights=self._given))
        self._written.add(module)
        for name in names:
            self._kept.pop(name, None)
            if self._written.issuperset(self._readers[name]):
                del self._given.tensors[name]
