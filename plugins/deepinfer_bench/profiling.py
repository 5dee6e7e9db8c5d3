"""Chrome traces, and what they say of where the time goes."""

from __future__ import annotations

import json
import logging
import math
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deepinfer_core.api import Platform

DEVICE_WORK = {"kernel", "gpu_memcpy", "gpu_memset"}
HOST_WORK = {"cpu_op"}
TABLE_ROWS = 25
NAME_WIDTH = 70

log = logging.getLogger("deepinfer")


@dataclass(frozen=True, order=True)
class Span:
    """Times are in microseconds."""

    start: float
    end: float
    name: str


def trace(platform: Platform, work: Callable[[], object], path: Path | None = None) -> list[Span]:
    """Run `work` under the profiler and return the device's kernels; a CPU's are its operators.

    Without a `path` to keep the trace in, a device's host is left unrecorded, and so unslowed.
    """
    from torch.profiler import ProfilerActivity, profile, supported_activities

    on_host = platform.device.type == "cpu"
    host = {ProfilerActivity.CPU}
    device = set() if on_host else set(supported_activities()) - host
    platform.synchronize()
    with profile(activities=device if device and not path else device | host) as profiler:
        work()
        platform.synchronize()
    with tempfile.TemporaryDirectory() as scratch:
        path = path or Path(scratch, "trace.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"]
    spans = _spans(events, HOST_WORK if on_host else DEVICE_WORK)
    return _outermost(spans) if on_host else spans


def write_profile(platform: Platform, work: Callable[[], object], path: Path) -> None:
    spans = trace(platform, work, path)
    log.info("%s\n%s", path, time_by_kernel(spans))


def idle_share(spans: list[Span]) -> float | None:
    """Return the share of the time from the first kernel to the last in which none ran."""
    if not spans:
        return None
    idle, reached = 0.0, spans[0].start
    for span in spans:
        idle += max(0.0, span.start - reached)
        reached = max(reached, span.end)
    return idle / (reached - spans[0].start)


def time_by_kernel(spans: list[Span]) -> str:
    if not spans:
        return "the profiler saw no work on the device"
    calls = Counter(span.name for span in spans)
    times = dict.fromkeys(calls, 0.0)
    reached = -math.inf
    # A kernel may start early and wait for the one before, so it counts from that one's end.
    for span in sorted(spans, key=lambda span: span.end):
        times[span.name] += span.end - max(span.start, reached)
        reached = span.end
    total = sum(times.values())
    lines = [f"{'share':>6} {'ms':>9} {'calls':>7} {'us/call':>9}  kernel"]
    for name in sorted(times, key=times.__getitem__, reverse=True)[:TABLE_ROWS]:
        time, count = times[name], calls[name]
        figures = f"{time / total:6.1%} {time / 1e3:9.2f} {count:7} {time / count:9.1f}"
        lines.append(f"{figures}  {name[:NAME_WIDTH]}")
    lines.append(f"{1:6.0%} {total / 1e3:9.2f} {len(spans):7} {'':9}  all")
    lines.append(f"idle while being profiled: {idle_share(spans):.1%}")
    return "\n".join(lines)


def _spans(events: list[dict[str, Any]], categories: set[str]) -> list[Span]:
    chosen = (event for event in events if event.get("cat") in categories and event.get("dur"))
    return sorted(Span(e["ts"], e["ts"] + e["dur"], e["name"]) for e in chosen)


def _outermost(spans: list[Span]) -> list[Span]:
    """Drop the operators that other operators call."""
    kept, reached = [], -math.inf
    for span in spans:
        if span.start >= reached:
            kept.append(span)
            reached = span.end
    return kept
