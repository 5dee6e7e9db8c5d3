"""How ranks find each other, and wait for each other during start-up: through a key-value store."""

from __future__ import annotations

import itertools
import json
import os
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.distributed import FileStore, PrefixStore, Store, rendezvous  # type: ignore[attr-defined]

from deepinfer_core.api import EngineDeadError
from deepinfer_core.distributed.launcher import POLL_SECONDS
from deepinfer_core.distributed.monitor import Monitor
from deepinfer_core.distributed.world import World

_attempts = itertools.count()


def open_store(world: World, timeout: timedelta) -> Store:
    if world.folder:  # A TCP store would be open to every user of the machine.
        store = FileStore(str(Path(world.folder, "store")), -1)
        store.set_timeout(timeout)
        return store
    # torchrun's store outlives a restart, and a program may try again after a start that failed.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    shared, *_ = next(rendezvous("env://", timeout=timeout))
    return PrefixStore(f"deepinfer/{restarts}/{next(_attempts)}", shared)


class Rendezvous:
    """Its waits have no time limit, because a rank may be downloading the model."""

    def __init__(self, world: World, store: Store, monitor: Monitor) -> None:
        self._world, self._store, self._monitor = world, store, monitor

    def all_gather(self, stage: str, value: Any) -> list[Any]:
        """Wait until all ranks have come to a stage of start-up, and return the value of each."""
        keys = [f"{stage}/{rank}" for rank in range(self._world.size)]
        self._store.set(keys[self._world.rank], json.dumps(value))
        while not self._store.check(keys):
            self._monitor.check()
            time.sleep(POLL_SECONDS)
        return [json.loads(self._store.get(key)) for key in keys]

    def require_same(self, stage: str, values: Mapping[str, Any]) -> None:
        first, *others = self.all_gather(stage, values)
        for rank, theirs in enumerate(others, 1):
            for name in sorted(first.keys() | theirs.keys()):
                if first.get(name) != theirs.get(name):
                    ours, its = (json.dumps(each.get(name, "absent")) for each in (first, theirs))
                    raise EngineDeadError(
                        f"ranks differ in {name}: {ours} on rank 0, {its} on rank {rank}"
                    )
