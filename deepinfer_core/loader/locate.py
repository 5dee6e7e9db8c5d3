"""Checking a checkpoint's tensors against the model's list, before any is read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from deepinfer_core.api import TensorPart, TensorSpec
from deepinfer_core.loader import names
from deepinfer_core.loader.shards import Shards, Stored, mismatch, report


@dataclass(frozen=True)
class Locator:
    shards: Shards
    specs: Mapping[str, TensorSpec]
    replaced: Mapping[str, Stored]
    """The tensors that come from an adapter instead."""
    ignores: Callable[[str], bool]

    def needed_files(self) -> list[str]:
        """Judge by the index, so that the wrong checkpoint is refused before it is downloaded."""
        index = self.shards.index
        if index is None:
            return list(self.shards.files)
        found = self._find(index)
        missing = [f"tensor {name} is missing" for name in self._missing(found)]
        report(self.shards.folder.name, self._surplus(index, found) + missing)
        return sorted({index[part.name] for part in found.values()})

    def locate(self, files: list[str]) -> dict[str, Stored]:
        """Return where each tensor's bytes begin, or raise one error for all that is wrong."""
        tensors, faults = self.shards.read_headers(files)
        found = self._find(tensors)
        problems = [f"{file} {fault}" for file, fault in faults.items()]
        problems += self._surplus(tensors, found)
        index = self.shards.index or {}
        promised = self._find(index)
        for name in self._missing(found):
            file = index[promised[name].name] if name in promised else files[0]
            if file not in faults:
                problems.append(f"tensor {name} in {file} is missing")
        located = dict(self.replaced)
        for name, part in found.items():
            if name not in located:
                stored = tensors[part.name]
                spec = self.specs[name]
                shape = next((s for s in spec.other_shapes if list(s) == stored.shape), part.shape)
                if wrong := mismatch(stored, shape, spec.dtype):
                    problems.append(f"tensor {part.name} in {stored.file.path.name} {wrong}")
                else:
                    located[name] = stored.skip(part.start)
        report(self.shards.folder.name, list(dict.fromkeys(problems)))
        return located

    def _find(self, stored: Collection[str]) -> dict[str, TensorPart]:
        return names.tie(self.specs, names.find(self.specs, stored))

    def _missing(self, found: Mapping[str, TensorPart]) -> list[str]:
        return [name for name in self.specs if name not in found and name not in self.replaced]

    def _surplus(self, stored: Collection[str], found: Mapping[str, TensorPart]) -> list[str]:
        surplus = [n for n in names.unused(stored, found) if not self.ignores(names.unwrap(n))]
        if lora := next((name for name in surplus if ".lora_" in name), None):
            return [
                f"tensor {lora} is part of an adapter that was never merged: save the model after"
                " PEFT's merge_and_unload(), or the adapter alone with its save_pretrained()"
            ]
        if not surplus:
            return []
        others = f", nor for {len(surplus) - 1:,} more" if surplus[1:] else ""
        return [f"the model of config.json has no place for tensor {surplus[0]}{others}"]
