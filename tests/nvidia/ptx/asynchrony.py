"""Barriers, and copies that land some time after they begin."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from tests.nvidia.ptx.memory import POISON, locate, swizzle
from tests.nvidia.ptx.threads import instruction, require


@dataclass
class Barrier:
    """A phase ends when `count` have arrived and all the bytes that they announced have landed."""

    count: int
    arrived: int = 0
    bytes_due: int = 0
    phase: int = 0

    def update(self, arrivals=0, bytes_due=0):
        self.arrived += arrivals
        self.bytes_due += bytes_due
        require(self.arrived <= self.count, "more arrivals than the barrier counts")
        if self.arrived == self.count and not self.bytes_due:
            self.arrived, self.phase = 0, self.phase + 1


def _place(group, address):
    return group.read_uniform(address.base) + address.offset


def _barrier(group, address):
    require(_place(group, address) in group.program.barriers, "no barrier was made here")
    return group.program.barriers[_place(group, address)]


@instruction(r"(bar|barrier)\.(sync|arrive)")
def synchronize(group, parts, number, count=None):
    count = int(count or group.program.threads)
    barrier = group.program.barriers.setdefault((group.read_uniform(number), count), Barrier(count))
    phase = barrier.phase
    barrier.update(group.size)
    return lambda: parts[1] == "arrive" or barrier.phase > phase


@instruction(r"mbarrier\.init\.shared::cta\.b64")
def make_barrier(group, parts, address, count):
    group.program.barriers[_place(group, address)] = Barrier(group.read_uniform(count))


@instruction(r"mbarrier\.arrive(\.expect_tx)?\.shared(::cta)?\.b64")
def arrive(group, parts, _state, address, *announced):
    require(len(announced) == ("expect_tx" in parts), "the emulator lacks arrivals with a count")
    threads = group.active.sum()
    _barrier(group, address).update(threads, threads * sum(map(int, announced)))
    return lambda: True  # Whoever waited for this gets the chance to overtake.


@instruction(r"mbarrier\.try_wait\.parity\.shared\.b64")
def await_phase(group, parts, out, address, parity):
    barrier, parity = _barrier(group, address), group.read_uniform(parity)
    group.write(out, group.everyone)
    return lambda: barrier.phase % 2 != parity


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


@instruction(r"cp\.async\.mbarrier\.arrive\.noinc\.shared\.b64")
def arrive_after_copies(group, parts, address):
    barrier, threads = _barrier(group, address), group.active.sum()
    copies, group.copies = [land for batch in group.copies for land in batch], [[]]
    group.program.transfers.append([*copies, partial(barrier.update, threads)])


@instruction(r"cp\.async\.bulk\.tensor\.2d\.shared::cluster\.global\.mbarrier::complete_tx::bytes")
def copy_block(group, parts, destination, source, address):
    """The copy engine fills up with zeros what lies beyond the tensor."""
    tensor, layout = group.program.descriptors[group.read_uniform(source[0], "u64")]
    (rows, columns), width = layout["block_size"], 16 << layout["swizzle"]
    corners = group.read_all(source[1], "s32")[group.active]
    (memory, starts), barrier = locate(group, destination), _barrier(group, address)
    require(corners.min() >= 0, "out of bounds")
    require(not (starts % 128).any(), "misaligned access")
    for start, (left, top) in zip(starts, corners, strict=True):
        present, block = tensor[top:, left:][:rows, :columns], tensor.new_zeros(rows, columns)
        block[: len(present), : present.shape[1]] = present
        pieces = block.view(torch.uint8).numpy().reshape(-1, 16)
        land = _begin_copy(memory, swizzle(start + 16 * np.arange(len(pieces)), width), pieces)
        group.program.transfers.append([land, partial(barrier.update, bytes_due=-pieces.size)])


@instruction(r"(griddepcontrol|fence\.proxy|wgmma\.fence|setmaxnreg)\..*")
def ignore(group, parts, *operands):
    """Here kernels never overlap, all see a write at once, and registers never run out."""
