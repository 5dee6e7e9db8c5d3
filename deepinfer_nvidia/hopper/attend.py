"""`attend` for Hopper, at 64 heads of 512 channels of which the last 64 are rotated.

A tile of entries passes through four groups of warps. The first unpacks it into shared memory, the
second multiplies it by the queries and takes the softmax, and the other two each mix half of the
channels. There is room for two tiles, so two of these three stages are always at work.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from deepinfer_nvidia.hopper.compat import async_load, reinterpret
from deepinfer_nvidia.hopper.groups import (
    FLAT,
    SWIZZLED,
    THREADS,
    UNSWIZZLED,
    Turns,
    await_empty,
    await_filled,
    by_rows,
    columns_of,
    halves,
    make_turns,
    product_layout,
    release,
    rows_of,
    span,
)
from deepinfer_nvidia.kernels.launch import await_inputs, opaque
from deepinfer_nvidia.v41.attend import LOG2_E, Sources, find_window_entries
from deepinfer_nvidia.v41.entries import entry_words, unpack_global_entries, unpack_window_entries
from deepinfer_nvidia.v41.numerics import as_bits, beside, narrow, widen
from deepinfer_nvidia.v41.packing import GROW
from deepinfer_nvidia.v41.places import read_place

HEADS, WIDTH, ROPE = gl.constexpr(64), gl.constexpr(512), gl.constexpr(64)
TILE = gl.constexpr(64)
# Shared memory has room for the slots of so many selected entries.
MAX_TOP_K = 1024
# Four groups leave too few registers for an instruction that mixes more channels than this.
QUARTER = gl.constexpr(128)
WORDS = gl.constexpr(by_rows(4, 8))
VALUES = gl.constexpr(by_rows(8, 8))
LOGITS, MIXED = gl.constexpr(product_layout(64)), gl.constexpr(product_layout(128))


class Buffers(NamedTuple):
    queries: gl.shared_memory_descriptor
    query_turns: Turns
    tiles: gl.shared_memory_descriptor
    biases: gl.shared_memory_descriptor
    """0 for each entry of a tile that is present, and minus infinity for the others."""
    tile_turns: Turns
    weights: gl.shared_memory_descriptor
    decays: gl.shared_memory_descriptor
    masses: gl.shared_memory_descriptor
    weight_turns: Turns


class Tokens(NamedTuple):
    places: gl.tensor
    count: gl.tensor


@gluon.jit
def _count_tiles(reach: gl.constexpr, position: gl.tensor) -> gl.tensor:
    selected = gl.minimum((position + 1) // reach.ratio, reach.top_k)
    return gl.cdiv(reach.span, TILE) + gl.cdiv(selected, TILE)


@gluon.constexpr_function
def _scale_layout(words: int) -> gl.DistributedLinearLayout:
    """Each thread of `WORDS` gets the scales of its own codes."""
    lanes = [[0, 0], [0, 0], [0, 1]] if words == 4 else [[0, 0], [0, 1], [0, 2]]
    registers, warps = [[0, words // 2], [16, 0], [32, 0]], [[4, 0], [8, 0]]
    return gl.DistributedLinearLayout(registers, [*lanes, [1, 0], [2, 0]], warps, [], [64, words])


@gluon.jit
def _load(sources: gl.tensor, present: gl.tensor, BITS: gl.constexpr) -> gl.tuple:
    CODES: gl.constexpr = WIDTH * BITS // 32
    ROWS: gl.constexpr = gl.SliceLayout(1, _scale_layout(32 // BITS))
    words = gl.load(span(sources, CODES), present[:, None], 0)
    sources, present = (
        gl.convert_layout(sources, ROWS, True),
        gl.convert_layout(present, ROWS, True),
    )
    return as_bits(words), as_bits(gl.load(span(sources + CODES, 32 // BITS), present[:, None], 0))


@gluon.jit
def _quarters(x: gl.tensor) -> gl.tuple:
    left, right = halves(x)
    return halves(left) + halves(right)


@gluon.jit
def _fill(
    buffers: Buffers, turn: gl.tensor, packed: gl.tuple, present: gl.tensor, UNPACK: gl.constexpr
) -> None:
    buffer = await_empty(buffers.tile_turns, turn)
    buffers.biases.index(buffer).store(gl.where(present, 0.0, float("-inf")))
    # In quarters, so that few unpacked values wait in registers.
    words, scales = _quarters(packed[0].T), _quarters(packed[1].T)
    for quarter in gl.static_range(4):
        rows = buffers.tiles.index(buffer).slice(quarter * TILE // 4, TILE // 4)
        rows.store(UNPACK(opaque(words[quarter].T), scales[quarter].T))
    hopper.fence_async_shared()
    mbarrier.arrive(buffers.tile_turns.filled.index(buffer))


@gluon.jit
def _find_slots(
    chosen: gl.tensor, table: gl.tensor, TOP_K: gl.constexpr, PER_PAGE: gl.constexpr
) -> gl.tensor:
    """Return [tiles, TILE]: where a token's selected entries lie in the cache, or -1."""
    TILES: gl.constexpr = triton.next_power_of_2((TOP_K + TILE - 1) // TILE)
    places = span(rows_of(by_rows(4, 16), TILES) * TILE, TILE)
    numbers = gl.load(chosen + places, places < TOP_K, -1)
    pages = gl.load(table + numbers // PER_PAGE, numbers >= 0, 0)
    return gl.where(numbers >= 0, pages * PER_PAGE + numbers % PER_PAGE, -1)


@gluon.jit
def _load_selected(entries: gl.tensor, slots: gl.tensor) -> gl.tuple:
    return _load(entries + slots.to(gl.int64) * entry_words(WIDTH), slots >= 0, 4)


@gluon.jit
def _fill_selected(
    buffers: Buffers, turn: gl.tensor, entries: gl.tensor, found: gl.tensor, tiles: gl.tensor
) -> None:
    """A tile's loads are under way while the one before it is unpacked."""
    LANES: gl.constexpr = gl.SliceLayout(1, WORDS)
    slots = gl.allocate_shared_memory(gl.int32, found.shape, UNSWIZZLED, found)
    slots = reinterpret(slots, gl.int32, found.shape, FLAT)
    packed = _load_selected(entries, slots.index(0).load(LANES))
    for tile in range(tiles):
        following = slots.index(gl.minimum(tile + 1, tiles - 1)).load(LANES)
        loading = _load_selected(entries, gl.where(tile + 1 < tiles, following, -1))
        present = slots.index(tile).load(LANES) >= 0
        _fill(buffers, turn + tile, packed, present, unpack_global_entries)
        packed = loading


@gluon.jit
def _gather(
    buffers: Buffers, tokens: Tokens, sources: Sources, table_stride: gl.tensor, reach: gl.constexpr
) -> None:
    turn = 0
    for number in range(gl.program_id(0), tokens.count, gl.num_programs(0)):
        token = gl.to_tensor(number).to(gl.int64)
        place = read_place(tokens.places, token)
        if sources.selected is not None:
            table = sources.page_table + place[1] * table_stride
            chosen = sources.selected + token * reach.top_k
            slots = _find_slots(chosen, table, reach.top_k, reach.per_page)

        await_empty(buffers.query_turns, number // gl.num_programs(0))
        heads = sources.queries + token * sources.query_stride + rows_of(VALUES, HEADS) * WIDTH
        async_load(buffers.queries, span(heads, WIDTH))
        async_copy.mbarrier_arrive(buffers.query_turns.filled.index(0), increment_count=False)

        for start in range(0, reach.span, TILE):
            numbers = start + rows_of(WORDS, TILE)
            rows, present = find_window_entries(
                sources.ring, sources.fresh, token, place, numbers, WIDTH, reach
            )
            _fill(buffers, turn, _load(rows, present, 8), present, unpack_window_entries)
            turn += 1
        if sources.selected is not None:
            tiles = _count_tiles(reach, place[0]) - gl.cdiv(reach.span, TILE)
            _fill_selected(buffers, turn, sources.entries, slots, tiles)
            turn += tiles


@gluon.jit
def _weigh(buffers: Buffers, tokens: Tokens, sinks: gl.tensor, reach: gl.constexpr) -> None:
    SCALE: gl.constexpr = WIDTH**-0.5 * LOG2_E * GROW
    # The sink is the first logit.
    sink, turn = gl.maximum(gl.load(sinks + rows_of(LOGITS, HEADS)) * LOG2_E, -1e30), 0
    for token in range(gl.program_id(0), tokens.count, gl.num_programs(0)):
        tiles = _count_tiles(reach, read_place(tokens.places, token)[0])
        peak, mass = sink, gl.full((HEADS,), 1, gl.float32, gl.SliceLayout(1, LOGITS))
        await_filled(buffers.query_turns, token // gl.num_programs(0))
        for index in range(tiles):
            buffer = await_filled(buffers.tile_turns, turn)
            keys = buffers.tiles.index(buffer).permute((1, 0))
            logits = gl.zeros((HEADS, TILE), gl.float32, LOGITS)
            logits = hopper.warpgroup_mma(buffers.queries, keys, logits, use_acc=False)
            if index == tiles - 1:
                release(buffers.query_turns, token // gl.num_programs(0))

            bias = buffers.biases.index(buffer).load(gl.SliceLayout(0, LOGITS))
            logits = logits * SCALE + bias[None, :]
            new_peak = gl.maximum(peak, gl.max(logits, 1))
            weights, decay = gl.exp2(logits - new_peak[:, None]), gl.exp2(peak - new_peak)
            peak, mass = new_peak, mass * decay + gl.sum(weights, 1)

            await_empty(buffers.weight_turns, turn)
            buffers.weights.store(narrow(weights))
            buffers.decays.store(decay)
            buffers.masses.store(mass)
            hopper.fence_async_shared()
            mbarrier.arrive(buffers.weight_turns.filled.index(0))
            turn += 1


@gluon.jit
def _begin_mix(
    buffers: Buffers, values: gl.shared_memory_descriptor, mixed: gl.tensor
) -> gl.tensor:
    return hopper.warpgroup_mma(buffers.weights, values, mixed, is_async=True)


@gluon.jit
def _turn_back(x: gl.tensor, rotary: gl.tensor) -> gl.tensor:
    u, v = widen(x).reshape(HEADS, ROPE // 2, 2).split()
    turns = rotary + columns_of(by_rows(4, 8), ROPE // 2)[None, :]
    cos, sin = beside(gl.load(turns), u), beside(gl.load(turns + ROPE // 2), u)
    return beside(narrow(gl.join(u * cos + v * sin, v * cos - u * sin).reshape(HEADS, ROPE)), x)


@gluon.jit
def _mix(
    buffers: Buffers,
    tokens: Tokens,
    out: gl.tensor,
    rotary: gl.tensor,
    reach: gl.constexpr,
    FIRST: gl.constexpr,
) -> None:
    BY_HEAD: gl.constexpr = gl.SliceLayout(1, MIXED)
    staging, turn = gl.allocate_shared_memory(gl.bfloat16, (HEADS, ROPE), SWIZZLED), 0
    for token in range(gl.program_id(0), tokens.count, gl.num_programs(0)):
        position = read_place(tokens.places, token)[0]
        left, right = (gl.zeros((HEADS, QUARTER), gl.float32, MIXED),) * 2
        mass = gl.zeros((HEADS,), gl.float32, BY_HEAD)
        for _ in range(_count_tiles(reach, position)):
            await_filled(buffers.weight_turns, turn)
            tile = buffers.tiles.index(await_filled(buffers.tile_turns, turn))
            decay, mass = buffers.decays.load(BY_HEAD)[:, None], buffers.masses.load(BY_HEAD)
            running = (
                _begin_mix(buffers, tile.slice(FIRST, QUARTER, 1), left * decay),
                _begin_mix(buffers, tile.slice(FIRST + QUARTER, QUARTER, 1), right * decay),
            )
            left, right = hopper.warpgroup_mma_wait(0, running)
            release(buffers.tile_turns, turn)
            release(buffers.weight_turns, turn)
            turn += 1

        own = out + gl.to_tensor(token).to(gl.int64) * (HEADS * WIDTH) + FIRST
        factor = (1 / mass * GROW)[:, None]
        pieces = halves(narrow(left * factor)) + halves(narrow(right * factor))
        for piece in gl.static_range(4):
            staging.store(pieces[piece])
            values = staging.load(VALUES)
            if FIRST + (piece + 1) * ROPE == WIDTH:
                values = _turn_back(values, rotary + position.to(gl.int64) * ROPE)
            gl.store(span(own + piece * ROPE + rows_of(VALUES, HEADS) * WIDTH, ROPE), values)


@gluon.jit(do_not_specialize=["count", "table_stride"])
def hopper_attend(
    sources: Sources,
    table_stride: gl.tensor,
    out: gl.tensor,
    rotary: gl.tensor,
    sinks: gl.tensor,
    places: gl.tensor,
    reach: gl.constexpr,
    count: gl.tensor,
) -> None:
    buffers = Buffers(
        gl.allocate_shared_memory(gl.bfloat16, (HEADS, WIDTH), SWIZZLED),
        make_turns(1, THREADS, 1),
        gl.allocate_shared_memory(gl.bfloat16, (2, TILE, WIDTH), SWIZZLED),
        gl.allocate_shared_memory(gl.float32, (2, TILE), FLAT),
        make_turns(2, 1, 2),
        gl.allocate_shared_memory(gl.bfloat16, (HEADS, TILE), SWIZZLED),
        gl.allocate_shared_memory(gl.float32, (HEADS,), FLAT),
        gl.allocate_shared_memory(gl.float32, (HEADS,), FLAT),
        make_turns(1, 1, 2),
    )
    await_inputs()
    tokens = Tokens(places, count)
    gl.warp_specialize(
        [
            (_weigh, (buffers, tokens, sinks, reach)),
            (_mix, (buffers, tokens, out, rotary, reach, 0)),
            (_mix, (buffers, tokens, out, rotary, reach, 2 * QUARTER)),
            (_gather, (buffers, tokens, sources, table_stride, reach)),
        ],
        [4, 4, 4],
        [160, 160, 120],
    )
