"""Several stores as one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from deepinfer_core.api import CacheStore, Entries

logger = logging.getLogger("deepinfer")

T = TypeVar("T")


class Tiers(CacheStore):
    """Writes to all, and reads from the first that has an entry, which those before then keep.

    A call fails only if it fails in every tier: a full disk must not cut off the tiers below it.
    """

    def __init__(self, tiers: Sequence[CacheStore]) -> None:
        self._tiers = tiers
        self._reported: set[type] = set()

    def has(self, names: Sequence[str]) -> Sequence[bool]:
        # Every tier is asked, or a lower one would drop what a higher one is using the most.
        answers = self._ask_each(lambda tier: tier.has(names))
        return [any(found) for found in zip(*answers, strict=True)]

    def get(self, names: Sequence[str]) -> Entries:
        entries: dict[str, bytes] = {}

        def read(tier: CacheStore) -> None:
            missing = [name for name in names if name not in entries]
            if missing and (found := tier.get(missing)):
                entries.update(found)
                for higher in self._tiers[: self._tiers.index(tier)]:
                    try:
                        higher.put(found)
                    except Exception as error:
                        self._report(error)

        self._ask_each(read)
        return entries

    def put(self, entries: Entries) -> None:
        self._ask_each(lambda tier: tier.put(entries))

    def close(self) -> None:
        for tier in self._tiers:
            tier.close()

    def _ask_each(self, ask: Callable[[CacheStore], T]) -> list[T]:
        answers, errors = [], []
        for tier in self._tiers:
            try:
                answers.append(ask(tier))
            except Exception as error:
                errors.append(error)
        if not answers:
            raise errors[0]
        for failure in errors:
            self._report(failure)
        return answers

    def _report(self, error: Exception) -> None:
        if type(error) not in self._reported:
            self._reported.add(type(error))
            logger.warning("a tier of the cache store failed, and the others go on: %r", error)
