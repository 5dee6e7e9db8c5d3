"""Runs the suites without pytest."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from unittest import SkipTest

import torch

from deepinfer_core import testing
from deepinfer_core.api import Settings, StartupError
from deepinfer_core.engine.startup.resolver import Resolver
from deepinfer_core.loader.checkpoint import Checkpoint
from deepinfer_core.testing.kit import TOLERANCE, Kit, Suite

SUITES: list[type[Suite]] = [getattr(testing, name) for name in testing.__all__]


class Check(NamedTuple):
    test: Callable[..., None]
    """A suite's method."""
    shape: Any = None

    def __str__(self) -> str:
        return self.test.__name__ + ("" if self.shape is None else f" at {self.shape}")

    def run(self, kit: Kit) -> None:
        if not __debug__:
            raise RuntimeError("python -O has removed the checks")
        kit.generator.manual_seed(0)
        with kit.target.platform.activate(), torch.inference_mode():
            self.test(Suite(), kit, *([] if self.shape is None else [self.shape]))
            # A device reports its faults late, and they belong to this case.
            kit.target.platform.synchronize()

    def describe(self, error: Exception) -> str:
        """Say in one line how it failed. A bare assertion speaks through its source."""
        text = str(error) or traceback.extract_tb(error.__traceback__)[-1].line or ""
        kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
        return f"{self}: {kind}{' '.join(text.split())[:300]}"


@dataclass
class SuiteReport:
    suite: str
    dtype: str | None = None
    backends: dict[str, str] = field(default_factory=dict)
    passed: int = 0
    failed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    worst_error: float | None = None
    """Of a row against its norm. None if the suite compares only in other ways."""
    tolerance: float | None = None


def run_suites(settings: Settings, *, with_model: bool) -> Iterator[SuiteReport]:
    """Try what the settings choose: for their model, or else for each suite's own features."""
    resolver, model = Resolver(settings), None
    if with_model:
        model = resolver.architecture(Checkpoint.of(settings))
    for suite in SUITES:
        if model is None:
            native = None if "float32" in suite.dtypes else "bfloat16"
            yield _run_suite(suite, settings, suite.features, native)
        elif _concerns(suite, model.features):
            yield _run_suite(suite, settings, model.features, model.native_dtype)


def _concerns(suite: type[Suite], features: frozenset[str]) -> bool:
    return bool((suite.special_features or suite.features) & features)


def _run_suite(
    suite: type[Suite], settings: Settings, features: frozenset[str], native_dtype: str | None
) -> SuiteReport:
    resolver = Resolver(settings)
    target = resolver.target(features, native_dtype)
    dtype = str(target.dtype).removeprefix("torch.")
    outcome = SuiteReport(suite.__name__, dtype, tolerance=TOLERANCE[target.dtype])
    try:
        if dtype == "float32" and dtype not in suite.dtypes:
            raise StartupError("float32 turns off quantisation")
        resolver.backend_choices(target)
    except StartupError as error:
        outcome.skipped.append(str(error))
        return outcome
    for kind in suite.kinds:  # A partial backend comes after the one that it builds on.
        names = [str(choice.chosen) for choice in resolver.choices if choice.kind == kind]
        outcome.backends[kind] = "+".join(reversed(names))

    make_kit = partial(Kit, settings.model_dump() | {"dtype": dtype}, features)
    errors: list[float] = []
    for case in _cases(suite, real_sizes=target.platform.device.type != "cpu"):
        kit = None
        try:
            case.run(kit := make_kit())
            outcome.passed += 1
        except Exception as error:
            # A backend may refuse a shape or an operation, but it has to start.
            if kit and isinstance(error, SkipTest | StartupError):
                outcome.skipped.append(f"{case}: {error}")
            else:
                outcome.failed.append(case.describe(error))
        errors += kit.errors if kit else []
    outcome.worst_error = max(errors, default=None)
    return outcome


def _cases(suite: type[Suite], *, real_sizes: bool) -> Iterator[Check]:
    for name, test in vars(suite).items():
        if name.startswith("test_"):
            small, real = getattr(test, "shapes", ([None], []))
            yield from (Check(test, shape) for shape in [*small, *(real if real_sizes else ())])
