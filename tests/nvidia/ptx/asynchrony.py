"""Barriers, and copies that land some time after they begin."""

from dataclasses import dataclass

import numpy as np

from tests.nvidia.ptx.memory import POISON, locate
from tests.nvidia.ptx.threads import instruction, require


@dataclass
class Barrier:
    """A phase ends when `count` have arrived."""

    count: int
    arrived: int = 0
    phase: int = 0

    def update(self, arrivals):
        self.arrived += arrivals
        require(self.arrived <= self.count, "more arrivals than the barrier counts")
        if self.arrived == self.count:
            self.arrived, self.phase = 0, self.phase + 1


@instruction(r"(bar|barrier)\.(sync|arrive)")
def synchronize(group, parts, number, count=None):
    count = int(count or group.program.threads)
    barrier = group.program.barriers.setdefault((group.read_uniform(number), count), Barrier(count))
    phase = barrier.phase
    barrier.update(group.size)
    return lambda: parts[1] == "arrive" or barrier.phase > phase


def _begin_copy(memory, addresses, values):
    """Spoil the destination, and return the function that fills it."""
    memory.write(addresses, np.full_like(values, POISON))
    return lambda: memory.write(addresses, values)


@instruction(r"cp\.async\.c[ag]\.shared\.global")
def copy(group, parts, destination, source, size, real_size=None):
    memory, sources = locate(group, source, "global")
    sizes, size = group.read(real_size or size, "u32")[group.active], int(size, 0)
    require(np.isin(sizes, (0, size)).all(), "the emulator lacks partial copies")
    values = np.zeros((len(sources), size), np.uint8)
    values[sizes > 0] = memory.read(sources[sizes > 0], size)
    group.copies[-1].append(_begin_copy(*locate(group, destination), values))


@instruction(r"cp\.async\.commit_group")
def commit_copies(group, parts):
    group.copies.append([])


@instruction(r"cp\.async\.wait_group")
def await_copies(group, parts, may_run_on):
    while len(group.copies) - 1 > int(may_run_on, 0):
        for land in group.copies.pop(0):
            land()


@instruction(r"(griddepcontrol|fence\.proxy|wgmma\.fence)\..*")
def ignore(group, parts, *operands):
    """Here kernels never overlap, and all see a write at once."""
