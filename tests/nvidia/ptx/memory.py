"""Global and shared memory, and the plain ways to reach them."""

import numpy as np
import torch

from tests.nvidia.ptx.threads import TYPES, as_list, instruction, require

# No buffer starts at 0, and swizzling wants this alignment.
SHARED_START = 1024
POISON = 0xFF


class Memory:
    def __init__(self, buffers):
        """`buffers` has the bytes at each starting address."""
        self.buffers = buffers

    @classmethod
    def of_tensors(cls, tensors):
        storages = [tensor.untyped_storage() for tensor in tensors]
        return cls({s.data_ptr(): torch.ByteTensor().set_(s).numpy() for s in storages})

    def _locate(self, addresses, size):
        require(not (addresses % size).any(), "misaligned access")
        left = np.ones(len(addresses), bool)
        while left.any():
            first = addresses[left.argmax()]
            start = max((start for start in self.buffers if start <= first), default=None)
            require(start and first + size <= start + len(self.buffers[start]), "out of bounds")
            buffer = self.buffers[start]
            inside = (addresses >= start) & (addresses + size <= start + len(buffer))
            left &= ~inside
            items = buffer[: len(buffer) // size * size].reshape(-1, size)
            yield inside, items, (addresses[inside] - start) // size

    def read(self, addresses, size):
        """Return [address, byte]."""
        values = np.empty((len(addresses), size), np.uint8)
        for inside, items, places in self._locate(addresses, size):
            values[inside] = items[places]
        return values

    def write(self, addresses, values):
        values = np.ascontiguousarray(values).view(np.uint8)
        for inside, items, places in self._locate(addresses, values.shape[1]):
            items[places] = values[inside]


def locate(group, address, space="shared"):
    """Return the memory, and each active thread's address in it."""
    bases = group.read(address.base, "s32" if space == "shared" else "s64")[group.active]
    return group.program.memories[space], (bases + address.offset).astype(np.int64)


def swizzle(addresses, width):
    """Shuffle the 16-byte pieces of rows that are `width` bytes long, as the chip does."""
    return addresses ^ (addresses >> 7 & width // 16 - 1) << 4


@instruction(r"ld\.param\.[bs]\d+")
def load_parameter(group, parts, out, address):
    group.write(out, group.read(address.base, parts[-1]))


@instruction(r"ld\.(global|shared)(\.cg)?(\.v[24])?\.[bs]\d+")
def load(group, parts, out, address):
    memory, addresses = locate(group, address, parts[1])
    values = np.zeros((group.size, len(as_list(out))), TYPES[parts[-1]])
    values[group.active] = memory.read(addresses, values[0].nbytes).view(values.dtype)
    group.write_all(out, values)


@instruction(r"st\.(global|shared)(\.v[24])?\.b\d+")
def store(group, parts, address, values):
    memory, addresses = locate(group, address, parts[1])
    memory.write(addresses, group.read_all(values, parts[-1])[group.active])


@instruction(r"prefetch\.global\.L2")
def prefetch(group, parts, address):
    memory, addresses = locate(group, address, "global")
    memory.read(addresses, 1)
