"""Targets for coverage-guided fuzzing. pytest does not collect them, and atheris is no dependency.

    pip install atheris
    python -m tests.fuzz.guided regex FOLDER -max_total_time=600

Further flags go to libFuzzer. FOLDER gets the corpus, and one input for each kind of failure.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NamedTuple

MODULES = dict.fromkeys(("regex", "ebnf", "json_schema"), "constraints")
MODULES |= {name: name for name in ("replies", "rows", "entries")}


class Target(NamedTuple):
    check: Callable[[bytes], None]
    """It raises unless the input gets a right result or a clear error."""
    seeds: Sequence[bytes]
    words: Sequence[str]
    """What the fuzzer should try to put into an input."""
    mutate: Callable | None = None
    """From an input and a random generator to another of the same structure, or to None."""
    may_time_out: bool = False
    """The product itself ends such work at a deadline, with an error."""


def load_target(name):
    return getattr(import_module(f"{__name__}.{MODULES[name]}"), name.upper())
