"""Page-locked memory for experts. It cannot be reclaimed, so none is taken that is not there."""

from __future__ import annotations

from torch import Tensor

from deepinfer_core.api import SettingsError, StartupError, Target
from deepinfer_core.reference import host_memory
from deepinfer_offload.options import OffloadOptions
from deepinfer_offload.plan import MemoryPlan

# For each rank's own code, requests and staging buffers, and for the system.
SPARE_BYTES, SPARE_SHARE = 2e9, 0.03


class HostBuffers:
    def __init__(self, target: Target, plan: MemoryPlan) -> None:
        assert target.platform.host_link
        self._link, self._model = target.platform.host_link, target.settings.model
        self._ranks, self._size = plan.footprint.local_ranks, plan.residency.locked
        self.is_pool = False
        if pool_gb := target.settings.plugins.options("offload", OffloadOptions).pool_gb:
            if target.settings.load_format != "dummy":
                raise SettingsError('plugins.offload.pool_gb needs load_format = "dummy"')
            self._size, self.is_pool = min(self._size, pool_gb * 1e9), True
        self._taken = 0

    @property
    def full(self) -> bool:
        return self._taken >= self._size

    def check(self) -> None:
        self._require(self._size * self._ranks)

    def promise(self) -> None:
        self._link.promised = max(0, self._size - self._taken) * self._ranks

    def keep(self, rows: Tensor) -> Tensor:
        """Return a copy of a device's bytes."""
        self._require(rows.nbytes)  # Another program may have taken it since the start.
        buffer = self._link.allocate(rows.nbytes)
        self._taken += rows.nbytes
        self.promise()
        return buffer.view(rows.shape).copy_(rows)

    def _require(self, nbytes: float) -> None:
        memory = host_memory()
        spare = SPARE_BYTES * self._ranks + SPARE_SHARE * nbytes
        if nbytes + spare > memory.free:
            raise StartupError(
                f"{self._model} does not fit: the experts that are not resident need"
                f" {nbytes / 1e9:,.1f} GB{' more' if self._taken else ''} of host memory, with"
                f" {spare / 1e9:,.1f} GB to spare, and {memory.free / 1e9:,.1f} GB is free of the"
                f" {memory.total / 1e9:,.1f} GB that this process may use. Raise any limit of its"
                " container, use more devices, or keep more resident with resident_experts_gb"
            )
