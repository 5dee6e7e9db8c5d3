"""What /metrics shows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_GAUGES = {
    "open_requests": "HTTP requests that are running or queued",
    "running": "Sequences that are running",
    "waiting": "Sequences that are queued",
    "queued_tokens": "Prompt tokens that are still to be computed, less those that are cached",
    "free_pages": "Pages of the cache that no request holds",
    "total_pages": "Pages of the cache",
    "cache_usage": "The share of the cache that requests hold",
    "held_state_bytes": "State that waits in host memory for another engine to fetch it",
    "engines": "Engines that take work",
}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._values: dict[str, float] = {}
        self.first_token, self.duration = (
            Histogram(f"deepinfer_{name}_seconds", text, buckets=_SECONDS, registry=registry)
            for name, text in (
                ("first_token", "From a streamed request's arrival to its first token"),
                ("request", "From a request's arrival to its end"),
            )
        )
        self.errors = Counter("deepinfer_errors", "Refusals", ["status"], registry=registry)
        registry.register(self)

    def render(self, counters: Mapping[str, int]) -> bytes:
        self._values = dict(counters)
        if "total_pages" in counters:
            self._values["cache_usage"] = 1 - counters["free_pages"] / counters["total_pages"]
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        for name, value in self._values.items():
            if name in _GAUGES:
                yield GaugeMetricFamily(f"deepinfer_{name}", _GAUGES[name], value)
            else:
                text = f"{name.replace('_', ' ').capitalize()} since start-up"
                yield CounterMetricFamily(f"deepinfer_{name}", text, value)
