"""One rank's ties to the others: its process groups, and the monitor that watches over them."""

from __future__ import annotations

import logging
import os
from datetime import timedelta
from typing import Any

from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from deepinfer_core.api import Platform
from deepinfer_core.distributed.groups import DeviceGroup, HostGroup, gloo
from deepinfer_core.distributed.launcher import Launcher
from deepinfer_core.distributed.monitor import Monitor, TimeLimit
from deepinfer_core.distributed.rendezvous import Rendezvous, open_store
from deepinfer_core.distributed.world import World

logger = logging.getLogger("deepinfer")


class ParallelState:
    """`host` and `devices` are the groups of all ranks. They exist once `connect` has run."""

    host: HostGroup
    devices: DeviceGroup

    def __init__(self, world: World, timeout: float, launcher: Launcher | None = None) -> None:
        self.world, self.launcher = world, launcher
        late = f"a rank did not end its step in {timeout:g} s (rank_timeout)"
        self.step_limit = TimeLimit(timeout, late)
        self._timeout = timedelta(seconds=timeout)
        self._store = open_store(world, self._timeout)
        self.monitor = Monitor(world, self._store, launcher)
        self.rendezvous = Rendezvous(world, self._store, self.monitor)
        self._device_groups: list[DeviceGroup] = []

    def connect(self, platform: Platform) -> None:
        world, self._platform = self.world, platform
        has_own_device = platform.take_device(world.local_rank, world.local_size)
        self._own_devices = all(self.rendezvous.all_gather("device", has_own_device))
        if not self._own_devices and world.rank == 0:
            logger.warning("ranks share a device, so they talk through the host, without graphs")
        if world.on_one_machine and platform.device.type != "cpu":
            # These have no other way to be told to listen on loopback.
            os.environ.update(NCCL_SOCKET_IFNAME="lo", HCCL_SOCKET_IFNAME="lo")
        self.host = self.new_host_group("host", world.rank, world.size)
        self.devices = self.new_device_group("all", world.rank, world.size)

    def new_host_group(self, name: str, rank_in_group: int, size: int) -> HostGroup:
        return HostGroup(self._gloo(name, rank_in_group, size), self._timeout)

    def new_device_group(self, name: str, rank_in_group: int, size: int) -> DeviceGroup:
        group = self._device_group(name, rank_in_group, size)
        group.on_one_machine = self.world.on_one_machine
        self._device_groups.append(group)
        return group

    def close(self) -> None:
        """Call it once the graphs are gone, which hold on to the device groups."""
        self.monitor.close()
        try:
            if not self.monitor.failure:
                while self._device_groups:
                    with self._platform.activate():
                        self._device_groups.pop().close()
                if self.launcher:
                    self.launcher.wait()
        finally:
            if self.launcher:
                self.launcher.close()

    def _device_group(self, name: str, rank_in_group: int, size: int) -> DeviceGroup:
        store = PrefixStore(name, self._store)
        if self._own_devices:
            with self._platform.activate():
                backend = self._platform.process_group(store, rank_in_group, size, self._timeout)
            if backend is not None:
                self.monitor.on_failure(backend.abort)
                return DeviceGroup(backend, direct=True, store=PrefixStore("plugins", store))
        # To a CPU the host is no detour.
        on_cpu = self._platform.device.type == "cpu"
        return DeviceGroup(self._gloo(name, rank_in_group, size), direct=on_cpu)

    def _gloo(self, name: str, rank_in_group: int, size: int) -> Any:
        store, loopback = PrefixStore(f"gloo/{name}", self._store), self.world.on_one_machine
        return gloo(store, rank_in_group, size, self._timeout, loopback=loopback)
