"""Keeps the garbage collector's pauses short."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Spare full collections the present objects, such as PyTorch's, while a device would idle.

    Python can only thaw all objects at once. So if the program freezes any itself, before or
    meanwhile, they all stay as they are.
    """
    if _is_frozen(sys.modules):
        yield
        return
    gc.collect()
    gc.freeze()
    younger: list[None] = []
    try:
        yield
    finally:
        if not _is_frozen(younger):
            gc.unfreeze()


def _is_frozen(container: object) -> bool:
    # `gc.get_freeze_count` cannot tell: Python 3.12 counts some objects of its own there.
    return id(container) not in map(id, gc.get_objects())
