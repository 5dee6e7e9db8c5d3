"""Holds backends that have never run on the present chip against the reference."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name

from deepinfer_core.api import Backends
from deepinfer_core.engine.startup.engine_spec import EngineSpec
from deepinfer_core.engine.startup.resolver import unproven

# It is made of the conformance kit, which stands above the engine. So it comes by name, as the
# built-in plugins do, and only if it is needed.
SELF_CHECK = "deepinfer_core.testing.self_check:SelfCheck"


class StartupCheck:
    """What start-up asks of a self-check. This one has nothing to check."""

    def watching(self, backends: Backends) -> AbstractContextManager[None]:
        return nullcontext()

    def run(self) -> None:
        pass


def self_check(spec: EngineSpec) -> StartupCheck:
    target, doubtful = spec.target, unproven(spec.backends)
    if not (target.settings.self_check and doubtful):
        return StartupCheck()
    config, vocab_size = spec.checkpoint.config, spec.architecture.vocab_size
    check: StartupCheck = resolve_name(SELF_CHECK)(doubtful, target, config, vocab_size)
    return check
