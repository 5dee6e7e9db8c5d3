"""What the groups of warps have in common: layouts, and the hand-over of buffers."""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

THREADS = gl.constexpr(128)
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
"""For bfloat16 that tensor cores read."""
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def by_rows(each: int, threads: int) -> gl.BlockedLayout:
    """So many threads share a row, and each takes `each` neighbouring items at a time."""
    return gl.BlockedLayout([1, each], [32 // threads, threads], [4, 1], [1, 0])


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def rows_of(LAYOUT: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def columns_of(LAYOUT: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def span(starts: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """From the starts of rows to all their items."""
    LAYOUT: gl.constexpr = starts.type.layout.parent
    return starts[:, None] + columns_of(LAYOUT, WIDTH)[None, :]


@gluon.jit
def halves(x: gl.tensor) -> gl.tuple:
    """Split the columns, which each thread can do by itself."""
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


class Turns(NamedTuple):
    """The barriers of a ring of buffers. Turn t uses buffer t modulo their number."""

    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


@gluon.jit
def make_turns(BUFFERS: gl.constexpr, FILLERS: gl.constexpr, READERS: gl.constexpr) -> Turns:
    """A group counts as one, except that each thread counts if it fills by asynchronous copies."""
    turns = Turns(
        gl.allocate_shared_memory(gl.int64, (BUFFERS, 1), mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, (BUFFERS, 1), mbarrier.MBarrierLayout()),
    )
    for buffer in gl.static_range(BUFFERS):
        mbarrier.init(turns.filled.index(buffer), FILLERS)
        mbarrier.init(turns.emptied.index(buffer), READERS)
    return turns


@gluon.jit
def await_empty(turns: Turns, turn: gl.tensor) -> gl.tensor:
    """Return the buffer's number."""
    BUFFERS: gl.constexpr = turns.filled.shape[0]
    mbarrier.wait(turns.emptied.index(turn % BUFFERS), (turn // BUFFERS + 1) & 1)
    return turn % BUFFERS


@gluon.jit
def await_filled(turns: Turns, turn: gl.tensor) -> gl.tensor:
    """Return the buffer's number."""
    BUFFERS: gl.constexpr = turns.filled.shape[0]
    mbarrier.wait(turns.filled.index(turn % BUFFERS), turn // BUFFERS & 1)
    return turn % BUFFERS


@gluon.jit
def release(turns: Turns, turn: gl.tensor) -> None:
    mbarrier.arrive(turns.emptied.index(turn % turns.filled.shape[0]))
