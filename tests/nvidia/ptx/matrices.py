"""The tensor cores' instructions. A warp holds a matrix as 8 x 8 blocks, four lanes to a row."""

from functools import cache

import numpy as np

from tests.nvidia.ptx.arithmetic import widen
from tests.nvidia.ptx.memory import SHARED_START, locate, swizzle
from tests.nvidia.ptx.threads import as_list, instruction, require


@instruction(r"(ld|st)matrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16")
def move_blocks(group, parts, first, second):
    names, address = (first, second) if parts[0] == "ldmatrix" else (second, first)
    memory, addresses = locate(group, address)

    def oriented(items):
        blocks = items.view(np.uint16).reshape(-1, 8, 8)
        return (blocks.swapaxes(1, 2) if "trans" in parts else blocks).copy().reshape(-1, 8)

    for block, name in enumerate(as_list(names)):
        rows = addresses.reshape(-1, 4, 8)[:, block].ravel()
        if parts[0] == "ldmatrix":
            group.write(name, oriented(memory.read(rows, 16)).view(np.uint32).ravel())
        else:
            memory.write(rows, oriented(group.read(name, "b32")))


def _left_operand(group, names):
    """Return [warp, 16, 16], from [warp, row, lane in the row, right half, lower half, pair]."""
    items = widen(group.read_all(names, "b32")).reshape(-1, 8, 4, 2, 2, 2)
    return items.transpose(0, 4, 1, 3, 2, 5).reshape(-1, 16, 16)


def _accumulate(group, out, a, b, addend):
    """From [warp, lower half, row, block, lane in the row, pair] to [thread, register]."""
    product = (a.astype(np.float64) @ b).reshape(-1, 2, 8, b.shape[-1] // 8, 4, 2)
    product = product.transpose(0, 2, 4, 3, 1, 5).reshape(group.size, -1)
    group.write_all(out, (product + addend).astype(np.float32))


@instruction(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.bf16\.bf16\.f32")
def warp_product(group, parts, out, a, b, addend):
    b = widen(group.read_all(b, "b32")).reshape(-1, 8, 4, 2, 2)
    b = b.transpose(0, 3, 2, 4, 1).reshape(-1, 16, 8)
    _accumulate(group, out, _left_operand(group, a), b, group.read_all(addend, "f32"))


@cache
def _described_items(descriptor, rows, transposed):
    """Return where the [rows, 16] items of a matrix are, counted in bfloat16 of shared memory."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    require(descriptor >> 62, "the emulator lacks matrices that are not swizzled")
    width = 256 >> (descriptor >> 62)
    row, k = np.ogrid[:rows, :16]
    if transposed:
        offsets = 2 * row // width * leading + 2 * row % width + k // 8 * stride + k % 8 * width
    else:
        offsets = row // 8 * stride + row % 8 * width + 2 * k
    return (swizzle(start + offsets, width) - SHARED_START) // 2


@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k16\.f32\.bf16\.bf16")
def begin_product(group, parts, out, a, b, accumulates, sign_a, sign_b, *transposed):
    require(sign_a == sign_b == "1", "the emulator lacks negated operands")
    shared = group.program.memories["shared"].buffers[SHARED_START].view(np.uint16)

    def reader(operand, rows, transposed):
        if isinstance(operand, list):
            return lambda: _left_operand(group, operand)
        items = _described_items(group.read_uniform(operand, "u64"), rows, transposed == "1")
        require(items.min() >= 0 and items.max() < len(shared), "out of bounds")
        return lambda: widen(shared[items])

    readers = reader(a, 64, transposed[0]), reader(b, 2 * len(out), transposed[-1])
    a, b = (read() for read in readers)
    addend = group.read_all(out, "f32") if group.read_uniform(accumulates, "pred") else 0
    _accumulate(group, out, a.reshape(64, 16), b.T, addend)
    group.products[-1] += zip(readers, (a, b), strict=True)


@instruction(r"wgmma\.commit_group\.sync\.aligned")
def commit_products(group, parts):
    group.products.append([])


@instruction(r"wgmma\.wait_group\.sync\.aligned")
def await_products(group, parts, may_run_on):
    """The chip may read an operand at any time until here."""
    while len(group.products) - 1 > int(may_run_on):
        for read, before in group.products.pop(0):
            require(read().tobytes() == before.tobytes(), "an operand changed under a product")
