"""The settings that may change only the speed, and seeded draws among them."""

from __future__ import annotations

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from deepinfer_core.api import Settings
from deepinfer_core.api.settings import PluginSettings
from deepinfer_core.config import merge
from deepinfer_core.registry import settings_schema

Table = Mapping[str, Any]


class Axis(NamedTuple):
    """One way to leave the plainest settings."""

    name: str
    choices: Sequence[Table]
    counter: str | None = None
    """What rises when it takes effect."""
    chance: float = 0.6


@dataclass(frozen=True)
class Draw:
    seed: int
    changes: Mapping[str, Table]
    """By the name of their axis."""

    @classmethod
    def among(cls, axes: Sequence[Axis], seed: int, *, every: bool = False) -> Draw:
        rng = random.Random(f"settings {seed}")
        taken = [axis for axis in axes if every or rng.random() < axis.chance]
        return cls(seed, {axis.name: rng.choice(axis.choices) for axis in taken})

    def without(self, name: str) -> Draw:
        return Draw(self.seed, {key: table for key, table in self.changes.items() if key != name})

    def on(self, plain: Settings) -> Settings:
        """A change's `plugins.enabled` adds to the others', and does not replace them."""
        tables = [plain.model_dump(exclude_unset=True), *self.changes.values()]
        enabled = {name for table in tables for name in table.get("plugins", {}).get("enabled", ())}
        return Settings.model_validate(merge([*tables, {"plugins": {"enabled": sorted(enabled)}}]))

    def __str__(self) -> str:
        pairs = (pair for table in self.changes.values() for pair in _pairs(table))
        return " ".join(dict.fromkeys(pairs)) or "the plainest settings"


def plainest(settings: Settings, context: int, plugins: Sequence[str]) -> Settings:
    """Keep what may change the answer. Then one sequence runs at a time, with nothing clever."""
    plain = {
        "batch_invariant": True,
        "max_model_len": context,
        "max_num_seqs": 1,
        "max_num_batched_tokens": context,
        "kv_cache_tokens": 16 * context,
        "enable_prefix_caching": False,
        "async_scheduling": False,
        "enforce_eager": True,
        "data_parallel_size": 1,
        "tensor_parallel_size": 1,
        "context_parallel_size": 1,
        "num_redundant_experts": 0,
        "eplb_interval": 0,
        "plugins": {"enabled": plugins},
    }
    plain |= {key: values[0] for key, _, values in _same_answer(plugins)}
    given = settings.model_dump(exclude_unset=True, exclude={"resident_experts_gb"})
    return Settings.model_validate(merge([given, plain]))


def engine_axes(context: int, plugins: Sequence[str] = ()) -> list[Axis]:
    """Return those that need neither a further plugin nor a second rank."""

    def setting(key: str, *values: object) -> list[Table]:
        return [{key: value} for value in values]

    sizes = 2, 3, context // 32, context // 16
    budgets = context // 15, context // 7 + 1, context // 4, context // 2 - 1
    return [
        Axis("batching", setting("max_num_seqs", *sizes), "shared_steps", chance=0.9),
        Axis("chunks", setting("max_num_batched_tokens", *budgets), "cut_prompts"),
        Axis("preemption", setting("kv_cache_tokens", context), "preemptions", chance=0.5),
        Axis("prefix hits", setting("enable_prefix_caching", True), "cached_tokens"),
        Axis("running ahead", setting("async_scheduling", True), "late_steps"),
        Axis("graphs", setting("enforce_eager", False), "graph_replays"),
        *(Axis(name, setting(key, *values[1:])) for key, name, values in _same_answer(plugins)),
    ]


def _same_answer(plugins: Sequence[str]) -> Iterator[tuple[str, str, list[Any]]]:
    """Yield the key, the name and the values of each declared setting that changes only speed."""
    schema = settings_schema(PluginSettings(enabled=tuple(plugins)))
    for key, field in schema.model_fields.items():
        notes = field.json_schema_extra
        if isinstance(notes, dict) and isinstance(values := notes.get("same_answer"), list):
            yield key, field.title or key, values


def _pairs(table: Table, under: str = "") -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _pairs(value, f"{under}{key}.")
        else:
            yield f"{under}{key}={value if isinstance(value, str) else json.dumps(value)}"
