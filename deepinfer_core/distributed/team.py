"""The life of the ranks: starting, finding each other, noticing a loss, and ending."""

from __future__ import annotations

import ctypes
import itertools
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.distributed import FileStore, PrefixStore, Store, rendezvous  # type: ignore[attr-defined]

from deepinfer_core.api import EngineDeadError, Platform, Settings, StartupError
from deepinfer_core.distributed.groups import DeviceGroup, HostGroup, gloo
from deepinfer_core.distributed.world import World

logger = logging.getLogger("deepinfer")

POLL_SECONDS = 0.05
EXIT_SECONDS = 10.0
"""How long a rank's process may take to end."""
ECHO_SECONDS = 0.5
"""How long an error that may well be this rank's own waits for a cause in another."""
FAILED = 2
PR_SET_PDEATHSIG = 1

_teams = itertools.count()


class Team:
    """One rank's ties to the others. A thread watches over them, since a device cannot."""

    host: HostGroup
    devices: DeviceGroup

    def __init__(self, place: World, timeout: float) -> None:
        self.place = place
        self.failure: str | None = None
        self._timeout = timedelta(seconds=timeout)
        self._deadline: float | None = None
        self._store = _open_store(place, self._timeout)
        self._device_groups: list[Any] = []
        self._children: list[subprocess.Popen[bytes]] = []
        self._ending = threading.Event()
        self._reap = weakref.finalize(self, _reap, self._children, place, os.getpid())
        watched = weakref.ref(self), self._ending
        threading.Thread(target=_watch, args=watched, name="deepinfer-ranks", daemon=True).start()

    @classmethod
    def start(cls, size: int, settings: Settings, module: str) -> Team:
        """Become rank 0, and run `module` for each other rank. It begins with `read_orders`."""
        place = World(0, size, 0, size, tempfile.mkdtemp(prefix="deepinfer-"))
        team = cls(place, settings.rank_timeout)
        # The same path finds the same plugins. Imports pass over entries that are not text.
        path = os.pathsep.join(entry or "." for entry in sys.path if isinstance(entry, str))
        for rank in range(1, size):
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=subprocess.PIPE,
                stdout=2,  # Results may be going to ours.
                env=os.environ | {"PYTHONPATH": path},
                start_new_session=True,  # Ctrl-C is for rank 0 to deal with.
            )
            team._children.append(child)
            orders = {
                "place": asdict(replace(place, rank=rank, local_rank=rank)),
                "settings": settings.model_dump(mode="json", exclude_unset=True),
            }
            assert child.stdin
            child.stdin.write(json.dumps(orders).encode() + b"\n")
            child.stdin.flush()
        return team

    def meet(self, stage: str, facts: Any = None) -> list[Any]:
        """Wait until all ranks have come to a stage of start-up, and return their facts.

        There is no limit, because one may be downloading the model.
        """
        keys = [f"{stage}/{rank}" for rank in range(self.place.size)]
        self._store.set(keys[self.place.rank], json.dumps(facts))
        while not self._store.check(keys):
            if failure := self.failure or self._reported():
                raise EngineDeadError(failure)
            time.sleep(POLL_SECONDS)
        return [json.loads(self._store.get(key)) for key in keys]

    def require_same(self, stage: str, facts: Mapping[str, Any]) -> None:
        first, *others = self.meet(stage, facts)
        for rank, theirs in enumerate(others, 1):
            for name in sorted(first.keys() | theirs.keys()):
                if first.get(name) != theirs.get(name):
                    ours, its = (json.dumps(each.get(name, "absent")) for each in (first, theirs))
                    raise EngineDeadError(
                        f"ranks differ in {name}: {ours} on rank 0, {its} on rank {rank}"
                    )

    def connect(self, platform: Platform) -> None:
        place = self.place
        alone = platform.take_device(place.local_rank, place.local_size)
        self._platform, self._apart = platform, all(self.meet("device", alone))
        if not self._apart and place.rank == 0:
            logger.warning("ranks share a device, so they talk through the host, without graphs")
        self.host = HostGroup(self._gloo("host", place.rank, place.size), self._timeout)
        self.devices = self.device_group("all", place.rank, place.size)

    def device_group(self, name: str, rank: int, size: int) -> DeviceGroup:
        store, on_cpu = PrefixStore(name, self._store), self._platform.device.type == "cpu"
        if self.place.folder and not on_cpu:
            # These have no other way to be told to listen on loopback.
            os.environ.update(NCCL_SOCKET_IFNAME="lo", HCCL_SOCKET_IFNAME="lo")
        if self._apart:
            with self._platform.activate():
                backend = self._platform.process_group(store, rank, size, self._timeout)
            if backend is not None:
                self._device_groups.append(backend)
                return DeviceGroup(backend, direct=True, store=PrefixStore("plugins", store))
        # To a CPU the host is no detour.
        return DeviceGroup(self._gloo(name, rank, size), direct=on_cpu)

    @contextmanager
    def together(self, *, timed: bool = True) -> Iterator[None]:
        """Work that needs all ranks. Whatever cuts it short leaves them out of step for good."""
        if self.failure:
            raise EngineDeadError(self.failure)
        self._deadline = time.monotonic() + self._timeout.total_seconds() if timed else None
        try:
            yield
        except EngineDeadError as error:
            self._fail(str(error))
            raise
        except StartupError as error:
            self._fail(f"{self._name}: {error}")
            raise
        except Exception as error:
            self._deadline = None
            self._fail(self._explain(error))
            raise EngineDeadError(self.failure) from error
        except BaseException:
            self._fail(f"{self._name} was interrupted")
            raise
        finally:
            self._deadline = None
        if self.failure:  # Exchanges that were aborted have left nonsense.
            raise EngineDeadError(self.failure)

    def expect_exits(self) -> None:
        self._ending.set()

    def close(self) -> None:
        """Call it once the graphs are gone, which hold on to the device groups."""
        self._ending.set()
        if not self.failure:
            while self._device_groups:
                self._device_groups.pop().shutdown()
            deadline = time.monotonic() + EXIT_SECONDS
            for child in self._children:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(max(0, deadline - time.monotonic()))
        self._reap()

    def check(self) -> None:
        """Called by the watching thread, which can act while the main one waits for a device."""
        deadline = self._deadline
        late = deadline is not None and time.monotonic() > deadline
        failure = self._too_slow if late else self._failure_elsewhere()
        if failure and not self._ending.is_set():
            self._fail(failure)
            if self.place.rank:
                logger.error("%s", self.failure)
                os._exit(FAILED)

    @property
    def _name(self) -> str:
        return f"rank {self.place.rank}"

    @property
    def _too_slow(self) -> str:
        return f"a rank did not end its step in {self._timeout.total_seconds():g} s (rank_timeout)"

    def _explain(self, error: Exception) -> str:
        """An error is often only the echo of another rank's end, which takes a while to show."""
        text, patience = " ".join(str(error).split()), ECHO_SECONDS
        if "gloo" not in text:
            own = f"{self._name}: {type(error).__name__}: {text}"
        elif "Timed out" in text:
            own = self._too_slow
        else:
            own, patience = f"another rank was lost ({text})", EXIT_SECONDS
        # Under torchrun no rank sees another's process, so there is nothing to wait for.
        deadline = time.monotonic() + (patience if self.place.folder else 0)
        while not (cause := self.failure or self._failure_elsewhere()):
            if time.monotonic() >= deadline:
                return own
            time.sleep(POLL_SECONDS)
        return cause

    def _gloo(self, name: str, rank: int, size: int) -> Any:
        store, loopback = PrefixStore(f"gloo/{name}", self._store), self.place.folder is not None
        return gloo(store, rank, size, self._timeout, loopback=loopback)

    def _reported(self) -> str | None:
        with suppress(RuntimeError):  # The store may have gone with the rank.
            if self._store.check(["failure"]):
                return self._store.get("failure").decode()
        return None

    def _failure_elsewhere(self) -> str | None:
        for rank, child in enumerate(list(self._children), 1):
            if (status := child.poll()) is not None and status < 0:
                return f"rank {rank} was ended by {signal.Signals(-status).name}"
            if status is not None:
                return self._reported() or f"rank {rank} ended with status {status}"
        return self._reported()

    def _fail(self, failure: str) -> None:
        if self.failure:
            return
        self.failure = failure
        self._ending.set()
        _kill(self._children)
        # This frees a device that waits for a lost rank. It returns only once the graphs are gone.
        for backend in self._device_groups:
            threading.Thread(target=backend.abort, daemon=True).start()
        with suppress(RuntimeError):
            self._store.compare_set("failure", "", failure)


def read_orders() -> tuple[World, Settings]:
    """In a rank that `Team.start` started. From here on it ends when rank 0's process does."""
    orders = json.loads(sys.stdin.buffer.readline())
    place = World(**orders["place"])

    def follow_rank_0() -> None:
        os.read(0, 1)
        shutil.rmtree(str(place.folder), ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=follow_rank_0, daemon=True).start()
    if sys.platform == "linux":
        # A stopped rank must wake to see that end. Not SIGKILL: Linux also sends the signal when
        # only the thread that started this process ends.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))
    return place, Settings.model_validate(orders["settings"])


def _open_store(place: World, timeout: timedelta) -> Store:
    if place.folder:
        store = FileStore(str(Path(place.folder, "store")), -1)
        store.set_timeout(timeout)
        return store
    # torchrun's store outlives a restart, and a program may try again after a start that failed.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    shared, *_ = next(rendezvous("env://", timeout=timeout))
    return PrefixStore(f"deepinfer/{restarts}/{next(_teams)}", shared)


def _watch(reference: weakref.ref[Team], ending: threading.Event) -> None:
    while not ending.wait(4 * POLL_SECONDS) and (team := reference()):
        team.check()
        del team


def _kill(children: list[subprocess.Popen[bytes]]) -> None:
    for child in list(children):
        if child.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def _reap(children: list[subprocess.Popen[bytes]], place: World, owner: int) -> None:
    if os.getpid() != owner:  # A fork of rank 0 is ending.
        return
    _kill(children)
    for child in children:
        child.communicate()
    if place.folder and place.rank == 0:
        shutil.rmtree(place.folder, ignore_errors=True)
