"""What a model needs of this machine, and the speed that its memory allows, from its config."""

from __future__ import annotations

import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from deepinfer_core.api import Platform, StartupError, Work
from deepinfer_core.engine.startup.engine_spec import EngineSpec
from deepinfer_core.loader.capacity import size_text
from deepinfer_core.loader.shards import ITEM_BYTES
from deepinfer_core.reference import host_memory

PROBE_BYTES = 128 << 20


@dataclass(frozen=True)
class Needs:
    """In bytes. Those of the device are one rank's, and those of the host are all the ranks'."""

    ranks: int
    device: int
    device_free: int
    resident_experts: int
    locked_experts: int
    experts_in_files: int
    tables: int
    """They are locked in host memory if it has room, and otherwise read from their files."""
    host_free: int
    disk: int
    disk_free: int
    tokens_per_s: float | None
    """The most for one request without drafts, by the bytes that it reads at the measured rates."""
    sweep_seconds: float | None
    """The least for a step that needs every expert on the host."""
    refusal: str | None

    @classmethod
    def of(cls, spec: EngineSpec, ranks: int) -> Needs:
        platform, footprint, offload = spec.target.platform, spec.footprint, spec.build_offload()
        residency, refusal, free = offload.residency, None, platform.memory().free
        device = footprint.dense + residency.resident + residency.slots
        try:
            offload.check()
        except StartupError as error:
            refusal = str(error)
        disk, disk_free = _stored_bytes(spec), shutil.disk_usage(spec.checkpoint.folder).free
        if device * (1 if platform.has_own_memory else ranks) > free:
            refusal = f"{spec.target.settings.model} does not fit the device"
        elif disk > disk_free and _download_bytes(spec) > disk_free:
            refusal = (
                f"{spec.target.settings.model} does not fit the disk (HF_HOME moves the cache)"
            )
        tokens_per_s, sweep_seconds = _speed(spec, ranks)
        return cls(
            ranks=ranks,
            device=round(device),
            device_free=free,
            resident_experts=round(residency.resident),
            locked_experts=round(residency.locked * ranks),
            experts_in_files=round(residency.in_files * ranks),
            tables=round(footprint.tables),
            host_free=host_memory().free,
            disk=disk,
            disk_free=disk_free,
            tokens_per_s=tokens_per_s,
            sweep_seconds=sweep_seconds,
            refusal=refusal,
        )

    def rows(self) -> Iterator[tuple[str, str]]:
        experts = f", {size_text(self.resident_experts)} of them routed experts"
        weights = f"{size_text(self.device)} of weights{experts if self.resident_experts else ''}"
        each = f", for each of {self.ranks} ranks" if self.ranks > 1 else ""
        yield "Device memory", f"{weights}{each}; {size_text(self.device_free)} is free"
        host = [f"{size_text(self.locked_experts)} for experts"] * bool(self.locked_experts)
        host += [f"{size_text(self.tables)} for tables, or they stay on disk"] * bool(self.tables)
        needed = ", and ".join(host) or "none for weights"
        yield "Host memory", f"{needed}; {size_text(self.host_free)} is free"
        yield "Disk", f"about {size_text(self.disk)}; {size_text(self.disk_free)} is free"
        if self.experts_in_files:
            in_files = size_text(self.experts_in_files)
            yield "Experts in files", f"{in_files}, which are read and unpacked at each use"
        if self.tokens_per_s:
            yield "One request", f"at most {self.tokens_per_s:,.1f} tokens/s, without drafts"
        if seconds := self.sweep_seconds:
            rate = f"4,096 sequences make at most {4096 / seconds:,.0f} tokens/s"
            yield "A large step", f"at least {seconds:,.2f} s, so {rate}"
        if self.refusal:
            yield "Cannot start", self.refusal


def _stored_bytes(spec: EngineSpec) -> int:
    config = spec.checkpoint.config
    floats = 4 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 2
    stored = (each for each in spec.tensors.values() if not each.tied_to)
    return sum(math.prod(s.shape) * (ITEM_BYTES[s.dtype] if s.dtype else floats) for s in stored)


def _download_bytes(spec: EngineSpec) -> int:
    folder = spec.checkpoint.base
    return 0 if folder.is_local else folder.bytes_to_fetch(spec.checkpoint.shards.files)


def _speed(spec: EngineSpec, ranks: int) -> tuple[float | None, float | None]:
    """Return one request's tokens a second, and the seconds of a sweep.

    Among several ranks the first would depend on their network, which is not measured.
    """
    platform = spec.target.platform
    cost = spec.architecture.cost(Work(1, 1, 1, spec.target.dtype.itemsize))
    if cost is None or platform.memory().free < 4 * PROBE_BYTES:
        return None, None
    residency, link = spec.build_offload().residency, platform.host_link
    with platform.activate():
        out, source = torch.zeros(2, PROBE_BYTES, dtype=torch.uint8, device=platform.device)
        # A copy both reads and writes.
        seconds = cost.bytes / (2 * _copy_rate(platform, out, source))
        if not (link and residency.locked):
            return 1 / seconds if ranks == 1 else None, None
        sweep = residency.locked / _copy_rate(platform, out, link.allocate(PROBE_BYTES))
    experts = max(each.of_experts for each in spec.tensors.values())
    seconds += sweep * spec.architecture.experts_per_token / experts
    return 1 / seconds if ranks == 1 else None, sweep


def _copy_rate(platform: Platform, out: Tensor, source: Tensor) -> float:
    """Return the bytes a second of the best of a few copies."""
    marks = [platform.mark()]
    for _ in range(4):
        out.copy_(source, non_blocking=True)
        marks.append(platform.mark())
    platform.synchronize()
    return len(out) / min(map(platform.seconds, marks, marks[1:]))
