"""What the device can do at best, measured now, and how near to that some work came."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from deepinfer_core.api import Cost, Engine, Platform, Work

# Far more than any device's caches hold.
BUFFER_BYTES = 1 << 29
SIDES = (512, 1024, 2048, 4096, 8192)
# A product that takes this long is large enough to reach the device's best rate.
LONG_ENOUGH_S = 0.02
TRIES = 5


def element_bytes(engine: Engine) -> int:
    dtype: torch.dtype = getattr(torch, engine.settings.dtype)
    return dtype.itemsize


def timings(platform: Platform, work: Callable[[], object], repeats: int) -> list[float]:
    """Return seconds by the device's clock. An untimed run lets the host get ahead of it."""
    work()
    marks = [platform.mark()]
    for _ in range(repeats):
        work()
        marks.append(platform.mark())
    platform.synchronize()
    return [platform.seconds(marks[index], marks[index + 1]) for index in range(repeats)]


def _square_product(engine: Engine, side: int, *, rounds_inputs: bool) -> Callable[[], object]:
    """It is in FP8 if the model quantises its activations, and the chip can multiply those."""
    device = engine.platform.device
    values = torch.randn(2, side, side, device=device)
    has_fp8 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    if has_fp8 and (rounds_inputs or "quantized_weights" in engine.architecture.features):
        (a, b), one = values.to(torch.float8_e4m3fn), values.new_ones(())
        return partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    a, b = values.to(getattr(torch, engine.settings.dtype))
    return partial(torch.mm, a, b.T)


@dataclass
class Stopwatch:
    platform: Platform
    repeats: int
    use_graphs: bool
    # Graphs share a pool of memory, which cannot be used again once the last of them is gone.
    _graphs: list[Callable[[], object]] = field(default_factory=list)

    def median_seconds(self, work: Callable[[], object]) -> float:
        if self.use_graphs:
            work()
            work = self.platform.capture(work)
            self._graphs.append(work)
        return statistics.median(timings(self.platform, work, self.repeats))


@dataclass(frozen=True)
class Ceilings:
    flops_per_s: float
    bytes_per_s: float

    @classmethod
    def measure(cls, engine: Engine, *, rounds_inputs: bool = False) -> Ceilings:
        """Take the best of PyTorch's own products, and of its copies and sums."""
        platform = engine.platform

        def best(work: Callable[[], object]) -> float:
            return min(timings(platform, work, TRIES))

        with platform.activate(), torch.inference_mode():
            flops = 0.0
            for side in SIDES:
                seconds = best(_square_product(engine, side, rounds_inputs=rounds_inputs))
                flops = max(flops, 2 * side**3 / seconds)
                if seconds > LONG_ENOUGH_S:
                    break
            buffer = torch.ones(2, BUFFER_BYTES // 8, device=platform.device)
            seconds = min(best(buffer.sum), best(partial(buffer[0].copy_, buffer[1])))
        return cls(flops, buffer.nbytes / seconds)

    def describe(self) -> dict[str, float]:
        return {
            "ceiling_tflops": round(self.flops_per_s / 1e12, 4),
            "ceiling_gb_per_s": round(self.bytes_per_s / 1e9, 1),
        }

    def least_seconds(self, engine: Engine, steps: Iterable[Work]) -> float | None:
        """Add up the limits of steps. None if the model cannot count them, or has several ranks."""
        settings, seconds = engine.settings, 0.0
        if (
            max(
                settings.data_parallel_size,
                settings.tensor_parallel_size,
                settings.context_parallel_size,
            )
            > 1
        ):
            return None
        for work in steps:
            # The products and the reading of the KV cache come one after the other.
            whole = engine.architecture.cost(work)
            products = engine.architecture.cost(replace(work, cached=min(work.cached, 1)))
            if whole is None or products is None:
                return None
            attention = Cost(whole.flops - products.flops, whole.bytes - products.bytes)
            seconds += sum(max(self._floors(part).values()) for part in (products, attention))
        return seconds

    def compare(self, cost: Cost | None, seconds: float) -> dict[str, Any]:
        """The limit is the longer of the arithmetic's time and the reading's."""
        if cost is None:
            return {}
        floors = self._floors(cost)
        bound = max(floors, key=floors.__getitem__)
        return {
            "flops": round(cost.flops),
            "bytes": round(cost.bytes),
            "bound": bound,
            "share_of_limit": round(floors[bound] / seconds, 4),
        }

    def _floors(self, cost: Cost) -> dict[str, float]:
        return {"compute": cost.flops / self.flops_per_s, "memory": cost.bytes / self.bytes_per_s}
