"""What all layers have in common: they form a tree, from which the rest is derived."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from deepinfer_core.api import (
    BuildContext,
    Cost,
    Rewritable,
    StateSpec,
    TensorGroup,
    TensorSpec,
    Work,
)


class Module:
    """A layer, or a part of a model that is made of layers.

    Its constructor needs only the config and allocates nothing. Its children are the modules in
    its attributes, alone or in a list, tuple or dict. An attribute whose name begins with an
    underscore holds no children, and a module with several parents counts once.
    """

    features: frozenset[str] = frozenset()
    """What this module itself needs of the backends."""
    deferred: bool = False
    """Its tensors are in the manifest, but are read only when its own `load` is called."""
    kept: float = 1
    """The part of its own tensors that this rank keeps."""
    _bound: bool = False

    def own_tensors(self) -> Mapping[str, TensorSpec]:
        """Return the checkpoint's tensors that this module itself reads."""
        return {}

    def own_state(self) -> Mapping[str, StateSpec]:
        """Return the state that this module itself needs, once it is bound."""
        return {}

    def split(self, group: TensorGroup) -> None:
        """Before `load`, keep only this rank's share of the weights. It may be called twice.

        A layer that splits still takes a whole input and gives a whole output, on every rank. So
        its parent need not know, and whatever has no `split` of its own is kept whole.
        """
        for child in self.children():
            if not child.deferred:
                child.split(group)

    def bind(self, context: BuildContext) -> None:
        """Read this module's own weights and take its operations. Its children are bound."""

    def rebind(self, context: BuildContext) -> bool:
        """Take new weights, and return whether all that a graph may refer to stayed in place.

        A backend may have kept a copy of what `bind` gave it, so by default that is run again.
        """
        self.bind(context)
        return not self.binds

    def own_device_tensors(self) -> Iterable[Tensor]:
        """Return the tensors in which this module itself keeps its weights, once it is bound."""
        return ()

    def cost(self, work: Work, rows: int) -> Cost:
        """Count the least that it takes to give so many rows of output."""
        return sum((child.cost(work, rows) for child in self.children()), Cost())

    def children(self) -> Iterator[Module]:
        for name, value in vars(self).items():
            if not name.startswith("_"):
                items = list(value.values()) if isinstance(value, dict) else value
                for item in items if isinstance(items, list | tuple) else [items]:
                    if isinstance(item, Module):
                        yield item

    def modules(self, *, deferred: bool = True) -> list[Module]:
        """Return this module and all below it, each after its children."""
        return list(self._walk({id(self)}, deferred))

    def _walk(self, seen: set[int], deferred: bool) -> Iterator[Module]:
        for child in self.children():
            if id(child) not in seen and (deferred or not child.deferred):
                seen.add(id(child))
                yield from child._walk(seen, deferred)
        yield self

    def tensors(self) -> dict[str, TensorSpec]:
        """Return the manifest: every tensor that the checkpoint must hold."""
        return {
            name: spec if module.kept == 1 else replace(spec, kept=module.kept)
            for module in self.modules()
            for name, spec in module.own_tensors().items()
        }

    def states(self) -> dict[str, StateSpec]:
        """Return the state of all the modules that `load` has bound."""
        modules = self.modules(deferred=False)
        return {name: spec for module in modules for name, spec in module.own_state().items()}

    @property
    def binds(self) -> bool:
        """If not, it is its parent that reads its tensors."""
        return type(self).bind is not Module.bind

    def reads(self) -> set[str]:
        """Return the names of the tensors that `bind` reads."""
        passive = (child for child in self.children() if not child.binds)
        return set(self.own_tensors()).union(*(child.reads() for child in passive))

    def loaded(self) -> list[Module]:
        return [module for module in self.modules() if module._bound]

    def device_tensors(self) -> list[Tensor]:
        return [tensor for module in self.loaded() for tensor in module.own_device_tensors()]

    def unload(self) -> None:
        """Let go of the backend's operations, until `reload` makes them anew."""
        for module in self.loaded():
            if isinstance(module, Operation):
                module._keep(_unloaded)

    def load(self, context: BuildContext) -> None:
        for module in self.modules(deferred=False):
            if not module._bound:
                module.bind(context)
                module._bound = True

    @torch.inference_mode()
    def reload(self, context: BuildContext) -> bool:
        """Read every weight again, from `context.weights`. Results are those of a fresh load.

        False means that an operation was replaced, and captured graphs must not be replayed.
        """
        if context.backends.dispatch.placed:
            raise RuntimeError("experts that eplb_interval moves cannot be given new weights")
        in_place = [module.rebind(context) for module in self.loaded()]
        return all(in_place)


class Parameter(Module):
    """A tensor that is used as it is stored, such as a gain or a table.

    Several names, each of this shape, are joined along the first axis. `stored` is the type that
    the checkpoint must have, and `dtype` the one to keep, by default the engine's. With `on_host`
    it stays in the checkpoint's file.
    """

    data: Tensor

    def __init__(
        self,
        name: str | Sequence[str],
        *shape: int,
        stored: str | None = None,
        dtype: torch.dtype | None = None,
        on_host: bool = False,
    ) -> None:
        self.names = [name] if isinstance(name, str) else list(name)
        self.spec, self.dtype = TensorSpec(shape, stored, on_host), dtype

    def own_tensors(self) -> Mapping[str, TensorSpec]:
        return dict.fromkeys(self.names, self.spec)

    def own_device_tensors(self) -> Iterable[Tensor]:
        return () if self.spec.on_host else (self.data,)

    def read(self, context: BuildContext) -> Tensor:
        if self.spec.on_host:
            return context.weights.map(*self.names)
        return context.weights.load(*self.names, dtype=self.dtype or context.dtype)

    def bind(self, context: BuildContext) -> None:
        self.data = self.read(context)

    def rebind(self, context: BuildContext) -> bool:
        if self.spec.on_host:
            return super().rebind(context)
        self.data.copy_(self.read(context))
        return True


class Operation(Module, ABC):
    """A layer whose weights a backend keeps, in a layout of its own."""

    run: Callable[..., Tensor]

    @abstractmethod
    def make(self, context: BuildContext) -> Callable[..., Tensor]:
        """Read the weights, and return the backend's operation on them."""

    def bind(self, context: BuildContext) -> None:
        self._keep(self.make(context))

    def rebind(self, context: BuildContext) -> bool:
        new = self.make(context)
        if isinstance(self._operation, Rewritable) and self._operation.write(new):
            return True
        self._keep(new)
        return False

    def own_device_tensors(self) -> Iterable[Tensor]:
        kept = self._operation.tensors if isinstance(self._operation, Rewritable) else ()
        return [tensor for tensor in kept if tensor is not None]

    def _keep(self, operation: Callable[..., Tensor]) -> None:
        self._operation = operation
        self.run = operation.run if isinstance(operation, Rewritable) else operation


def _unloaded(*_: Tensor) -> Tensor:
    raise AssertionError("the weights were dropped")
