"""The gated delta rule on tensor cores, in chunks that lie at fixed positions.

A decode runs its token's whole chunk again, with zeros for the tokens yet to come. So it has the
bits of a prefill, and it only reads the matrices, which are written once for each chunk.

With S the matrix before a chunk, and d[t, j] the decay from token j to token t, a token writes

    u[t] = strength[t] * (v[t] - d[t, -1] S k[t] - sum over j < t of d[t, j] (k[t] . k[j]) u[j])

`solve` inverts these equations, which needs no S, for all chunks at once. `scan` carries S along.
"""

from __future__ import annotations

import triton
import triton.language as tl

from deepinfer_nvidia.kernels.launch import await_inputs

CHUNK = tl.constexpr(16)
SPAN_FIELDS = tl.constexpr(8)
_SEQUENCES = tl.constexpr(256)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["rows"])
def find_spans(
    rows: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    folded: tl.tensor,
    spans: tl.tensor,
    chunk_ends: tl.tensor,
    live: tl.tensor,
    count: tl.tensor,
    ROLLBACK: tl.constexpr,
) -> None:
    """Write each sequence's span, and how many sequences there are before the padding.

    `folded` says how many positions a row's matrices hold, and is moved on to the step's end.
    """
    await_inputs()
    chunks_before, last = 0, 0
    for offset in range(0, count, _SEQUENCES):
        index = offset + tl.arange(0, _SEQUENCES)
        listed = index < count
        row = tl.load(rows + index, listed, 0).to(tl.int32)
        first = tl.load(query_starts + index, listed, 0).to(tl.int32)
        length = tl.load(query_starts + index + 1, listed, 0).to(tl.int32) - first
        real = (row > 0) & (length > 0)
        end = tl.load(seq_lens + index, real, 0).to(tl.int32)
        start = tl.where(real, end - length, 0)
        # It may have come from a store, and must not lead outside the tensors.
        base = tl.load(folded + row, real & (start > 0), 0)
        base = tl.minimum(tl.maximum(base, tl.maximum(start - ROLLBACK, 0)), start) // CHUNK * CHUNK
        after = tl.maximum(end - ROLLBACK, base) // CHUNK * CHUNK
        tl.store(folded + row, after, real)

        chunks = (end - base + CHUNK - 1) // CHUNK
        ends = chunks_before + tl.cumsum(chunks, 0)
        tl.store(chunk_ends + index, ends, listed)
        fields = row, first - start, start, end, base, after, ends - chunks - base // CHUNK
        for field in tl.static_range(len(fields)):
            tl.store(spans + index * SPAN_FIELDS + field, fields[field], listed)
        chunks_before += tl.sum(chunks)
        last = tl.maximum(last, tl.max(tl.where(real, index + 1, 0)))
    tl.store(live, last)


@triton.jit
def _span(spans: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return its row; what turns a position into a token; where its new tokens start and end;
    what its matrices hold before the step and after; and what turns its chunks into the step's."""
    at = spans + sequence * SPAN_FIELDS
    row, to_token = tl.load(at).to(tl.int64), tl.load(at + 1).to(tl.int64)
    start, end, base, after = tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)
    return row, to_token, start, end, base, after, tl.load(at + 6)


@triton.jit
def _rows(starts: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, triton.next_power_of_2(max(DIM, 16)))[None, :]
    return tl.load(starts[:, None] + columns, wanted[:, None] & (columns < DIM), 0.0)


@triton.jit
def _invert(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return the inverse of I + `lower`, from the inverses of ever larger blocks on its diagonal.

    The series in powers of `lower` takes as many products, but cancels badly where keys repeat.
    """
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    apart = row ^ column
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, 4):
        corners = tl.where(apart >> level == 1, lower, 0.0)
        half = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(half, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["count"])
def solve(
    mixed: tl.tensor,
    rates: tl.tensor,
    mixed_ring: tl.tensor,
    rate_ring: tl.tensor,
    squares: tl.tensor,
    decays: tl.tensor,
    spans: tl.tensor,
    owners: tl.tensor,
    count: tl.tensor,
    LAYERS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    RING: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """For a chunk and a head, `squares` gets the inverse and then the queries' decayed scores.
    `decays` gets the decay from the chunk's start to each token, and then from there to its end."""
    QUERIES: tl.constexpr = KEY_HEADS * DK
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = 2 * QUERIES + HEADS * DV
    await_inputs()
    chunk, key_head = tl.program_id(0), tl.program_id(1)
    sequence = tl.load(owners + chunk)
    if sequence < count:
        row, to_token, start, end, _, _, to_chunk = _span(spans, sequence)
        index = tl.arange(0, CHUNK)
        positions = (chunk - to_chunk) * CHUNK + index
        old, live, tokens = positions < start, positions < end, positions + to_token
        slots = row * (LAYERS * RING) + positions % RING
        new = mixed + tokens * CHANNELS
        sources = tl.where(old, mixed_ring + slots * (CHANNELS - QUERIES), new + QUERIES)
        keys = _rows(sources + key_head * DK, live, DK)
        queries = _rows(new + key_head * DK, live & ~old, DK)
        overlaps = tl.dot(keys, keys.T, input_precision=PRECISION)
        scores = tl.dot(queries, keys.T, input_precision=PRECISION)

        pairs = tl.where(old, rate_ring + slots * (2 * HEADS), rates + tokens * (2 * HEADS))
        later, earlier = index[:, None], index[None, :]
        for member in range(GROUP):
            head = key_head * GROUP + member
            log_decay = tl.load(pairs + 2 * head, live, 0.0)
            strength = tl.load(pairs + 2 * head + 1, live, 0.0)
            # Summed for each pair apart: a difference of two long sums would lose a small one.
            sums = tl.cumsum(tl.where(later > earlier, log_decay[:, None], 0.0), 0)
            between = tl.where(later >= earlier, tl.exp(sums), 0.0)
            lower = tl.where(later > earlier, overlaps * between * strength[:, None], 0.0)
            inverse = _invert(lower, PRECISION) * strength[None, :]

            at = (chunk.to(tl.int64) * HEADS + head) * 2
            square = squares + at * (CHUNK * CHUNK) + later * CHUNK + earlier
            tl.store(square, inverse)
            tl.store(square + CHUNK * CHUNK, scores * between)
            to_end = tl.sum(tl.where(later == CHUNK - 1, between, 0.0), 0)
            tl.store(decays + at * CHUNK + index, tl.exp(tl.cumsum(log_decay, 0)))
            tl.store(decays + (at + 1) * CHUNK + index, to_end)


@triton.jit
def _load_state(
    stored: tl.tensor, exists: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """A block is stored in the order of the tensor cores' registers, and needs no shuffle."""
    flat = tl.load(stored + tl.arange(0, ROWS * DIM), exists, 0.0)
    return (
        flat.reshape(DIM // 8, ROWS // 16, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(ROWS, DIM)
    )


@triton.jit
def _store_state(
    stored: tl.tensor, state: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr
) -> None:
    by_register = state.reshape(ROWS // 16, 2, 8, DIM // 8, 4, 2).permute(3, 0, 2, 4, 1, 5)
    tl.store(stored + tl.arange(0, ROWS * DIM), by_register.reshape(ROWS * DIM))


@triton.jit
def scan(
    mixed: tl.tensor,
    mixed_ring: tl.tensor,
    squares: tl.tensor,
    decays: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    live: tl.tensor,
    LAYERS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    RING: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program holds `BLOCK` rows of a head's S. Tokens are the products' columns, so that each
    result is the next one's left operand, and no warp needs another's."""
    QUERIES: tl.constexpr = KEY_HEADS * DK
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = 2 * QUERIES + HEADS * DV
    BLOCKS: tl.constexpr = (DV + BLOCK - 1) // BLOCK
    COLUMNS: tl.constexpr = triton.next_power_of_2(max(DK, 16))
    await_inputs()
    block, index = tl.program_id(0), tl.arange(0, CHUNK)
    head, lanes = block // BLOCKS, block % BLOCKS * BLOCK + tl.arange(0, BLOCK)[:, None]
    channels, within = head * DV + lanes, lanes < DV
    count = tl.load(live)
    for turn in range(tl.program_id(1), count, tl.num_programs(1)):
        # Prompts come last in a batch, and take longest.
        row, to_token, start, end, base, after, to_chunk = _span(spans, count - 1 - turn)
        stored = matrices + (row * (LAYERS * HEADS * BLOCKS) + block) * (BLOCK * COLUMNS)
        state = _load_state(stored, base > 0, BLOCK, COLUMNS)
        # The chunks that are folded in for good, and then the rest, by the very same code.
        for phase in range((after == base).to(tl.int32), 2):
            low = tl.where(phase == 0, base, after) // CHUNK
            high = (tl.where(phase == 0, after, end) + CHUNK - 1) // CHUNK
            for chunk in tl.range(low, high, num_stages=STAGES):
                positions = chunk * CHUNK + index
                old, seen, tokens = positions < start, positions < end, positions + to_token
                slots = row * (LAYERS * RING) + positions % RING
                new = mixed + tokens * CHANNELS
                sources = tl.where(old, mixed_ring + slots * (CHANNELS - QUERIES), new + QUERIES)
                keys = _rows(sources + head // GROUP * DK, seen, DK)
                queries = _rows(new + head // GROUP * DK, seen & ~old, DK)
                values = tl.load(sources[None, :] + QUERIES + channels, within & seen[None, :], 0.0)
                at = ((chunk + to_chunk).to(tl.int64) * HEADS + head) * 2
                square = squares + at * (CHUNK * CHUNK) + index[:, None] * CHUNK + index[None, :]
                inverse, scores = tl.load(square), tl.load(square + CHUNK * CHUNK)
                from_start = tl.load(decays + at * CHUNK + index)[None, :]
                to_end = tl.load(decays + (at + 1) * CHUNK + index)[None, :]
                whole = tl.load(decays + at * CHUNK + CHUNK - 1)

                rounded = state.to(keys.dtype)
                recalled = tl.dot(rounded, keys.T, input_precision=PRECISION) * from_start
                outputs = tl.dot(rounded, queries.T, input_precision=PRECISION) * from_start
                missing = (values.to(tl.float32) - recalled).to(keys.dtype)
                written = tl.dot(missing, inverse.T, input_precision=PRECISION)
                outputs = tl.dot(
                    written.to(keys.dtype), scores.T, outputs, input_precision=PRECISION
                )
                lasting = (written * to_end).to(keys.dtype)
                state = tl.dot(lasting, keys, state * whole, input_precision=PRECISION)
                targets = out + tokens[None, :] * (HEADS * DV) + channels
                tl.store(targets, outputs, within & (seen & ~old)[None, :])
            if phase == 0:
                _store_state(stored, state, BLOCK, COLUMNS)
