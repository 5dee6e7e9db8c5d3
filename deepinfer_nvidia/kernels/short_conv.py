"""What Gated DeltaNet does to each token on its own, before the delta rule and after it.

A program takes one query, key or value head of a few tokens. The rings are written only after the
delta rule, when nothing reads them any more.
"""

from __future__ import annotations

import triton
import triton.language as tl

from deepinfer_nvidia.kernels.launch import await_inputs

TOKENS = tl.constexpr(8)


@triton.jit
def _places(token_rows: tl.tensor, positions: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return this program's tokens, their rows and their positions. Padding has row 0."""
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    rows = tl.load(token_rows + tokens, tokens < count, 0)
    return tokens, rows, tl.load(positions + tokens, tokens < count, 0).to(tl.int32)


@triton.jit
def _columns(DIM: tl.constexpr) -> tl.tensor:
    """They are spelt out for each token, so that weights are loaded in the tokens' own layout."""
    PADDED: tl.constexpr = triton.next_power_of_2(DIM)
    return tl.arange(0, PADDED)[None, :].broadcast_to(TOKENS, PADDED)


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    """Its instructions bound these kernels, and `exp` and a division take twice as many."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return x * root * root


@triton.jit
def _convolved(
    inputs: tl.tensor,
    stride: tl.tensor,
    ring: tl.tensor,
    taps: tl.tensor,
    token_rows: tl.tensor,
    places: tl.tuple,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tensor:
    tokens, rows, positions = places
    columns = _columns(DIM)
    total = tl.zeros(columns.shape, tl.float32)
    for tap in tl.static_range(WIDTH):
        back = WIDTH - 1 - tap
        exists = (rows > 0) & (positions >= back)
        in_batch = tl.load(token_rows + tokens - back, exists & (tokens >= back), 0) == rows
        kept = ring + (positions - back) % RING * CHANNELS
        sources = tl.where(in_batch, inputs + (tokens - back) * stride, kept)
        earlier = tl.load(sources[:, None] + columns, exists[:, None] & (columns < DIM), 0.0)
        weights = tl.load(taps + tap * CHANNELS + columns, columns < DIM, 0.0)
        total = tl.fma(earlier.to(tl.float32), weights, total)
    return _silu(total)


@triton.jit(do_not_specialize=["count"])
def convolve(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    strengths: tl.tensor,
    steps: tl.tensor,
    taps: tl.tensor,
    log_rate: tl.tensor,
    step_bias: tl.tensor,
    mixed: tl.tensor,
    rates: tl.tensor,
    input_ring: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    step_stride: tl.tensor,
    step_head_stride: tl.tensor,
    LAYERS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUT_RING: tl.constexpr,
) -> None:
    """Write the queries, keys and values to `mixed`, and log decays and strengths to `rates`."""
    CHANNELS: tl.constexpr = KEY_HEADS * (2 * DK + GROUP * DV)
    await_inputs()
    key_head, part = tl.program_id(1), tl.program_id(2)
    places = _places(token_rows, positions, count)
    tokens, rows, _ = places
    ring = input_ring + rows * (LAYERS * INPUT_RING * CHANNELS)
    real, out = (rows > 0)[:, None], mixed + tokens[:, None] * CHANNELS
    if part < 2:
        channel = (part * KEY_HEADS + key_head) * DK
        source = tl.where(part == 0, queries, keys) + key_head * key_head_stride
        x = _convolved(
            source, key_stride, ring + channel, taps + channel, token_rows, places,
            DK, CHANNELS, WIDTH, INPUT_RING,
        )  # fmt: skip
        scale = tl.rsqrt(tl.sum(x * x, 1) + 1e-6) * tl.where(part == 0, DK**-0.5, 1.0)
        key_columns = _columns(DK)
        tl.store(out + channel + key_columns, x * scale[:, None], real & (key_columns < DK))
    else:
        head = key_head * GROUP + part - 2
        channel = 2 * KEY_HEADS * DK + head * DV
        at = tokens * step_stride + key_head * step_head_stride + part - 2
        strength = tl.load(strengths + at, rows > 0, 0.0).to(tl.float32)
        step = tl.load(steps + at, rows > 0, 0.0).to(tl.float32) + tl.load(step_bias + head)
        rate = tl.exp(tl.load(log_rate + head))
        source = values + key_head * value_head_stride + (part - 2) * DV
        y = _convolved(
            source, value_stride, ring + channel, taps + channel, token_rows, places,
            DV, CHANNELS, WIDTH, INPUT_RING,
        )  # fmt: skip
        columns = _columns(DV)
        tl.store(out + channel + columns, y, real & (columns < DV))
        pair = rates + (tokens * (KEY_HEADS * GROUP) + head) * 2
        tl.store(pair, -rate * _softplus(step), rows > 0)
        tl.store(pair + 1, 1 / (1 + tl.exp(-strength)), rows > 0)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """A head with a long memory has a tiny step, most of whose bits `1 + small` would lose."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small * (1 / 3)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit
def _slots(
    token_rows: tl.tensor,
    places: tl.tuple,
    count: tl.tensor,
    LAYERS: tl.constexpr,
    RING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return each token's slot in a ring, and whether no later token of the step has that slot."""
    tokens, rows, positions = places
    is_last = tl.load(token_rows + tokens + RING, tokens + RING < count, 0) != rows
    return rows * (LAYERS * RING) + positions % RING, is_last & (rows > 0)


@triton.jit
def _copy(sources: tl.tensor, targets: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr) -> None:
    columns = _columns(DIM)
    mask = wanted[:, None] & (columns < DIM)
    tl.store(targets[:, None] + columns, tl.load(sources[:, None] + columns, mask), mask)


@triton.jit(do_not_specialize=["count"])
def gate_and_keep(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    gates: tl.tensor,
    gain: tl.tensor,
    mixed: tl.tensor,
    rates: tl.tensor,
    out: tl.tensor,
    input_ring: tl.tensor,
    mixed_ring: tl.tensor,
    rate_ring: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    eps: tl.tensor,
    LAYERS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    INPUT_RING: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    """Normalise and gate `out` in place, and put each sequence's last tokens into its rings."""
    QUERIES: tl.constexpr = KEY_HEADS * DK
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = 2 * QUERIES + HEADS * DV
    await_inputs()
    key_head, part = tl.program_id(1), tl.program_id(2)
    places = _places(token_rows, positions, count)
    tokens, rows, _ = places
    input_slots, keeps_input = _slots(token_rows, places, count, LAYERS, INPUT_RING)
    slots, keeps = _slots(token_rows, places, count, LAYERS, RING)
    kept_inputs = input_ring + input_slots * CHANNELS
    # Old queries are not needed again, so this ring begins with the keys.
    new, kept = mixed + tokens * CHANNELS, mixed_ring + slots * (CHANNELS - QUERIES) - QUERIES
    if part < 2:
        channel = (part * KEY_HEADS + key_head) * DK
        source = tl.where(part == 0, queries, keys) + key_head * key_head_stride
        _copy(source + tokens * key_stride, kept_inputs + channel, keeps_input, DK)
        _copy(new + channel, kept + channel, keeps & (part == 1), DK)
    else:
        head = key_head * GROUP + part - 2
        channel = 2 * QUERIES + head * DV
        at = tokens * value_stride + key_head * value_head_stride + (part - 2) * DV
        columns = _columns(DV)
        mask = (rows > 0)[:, None] & (columns < DV)
        outputs = out + (tokens[:, None] * HEADS + head) * DV + columns
        x = tl.load(outputs, mask, 0.0).to(tl.float32)
        gate = _silu(tl.load(gates + at[:, None] + columns, mask, 0.0).to(tl.float32))
        normed = x * tl.rsqrt(tl.sum(x * x, 1) / DV + eps)[:, None]
        tl.store(outputs, normed * tl.load(gain + columns, columns < DV, 0.0) * gate, mask)

        _copy(values + at, kept_inputs + channel, keeps_input, DV)
        _copy(new + channel, kept + channel, keeps, DV)
        _copy(rates + (tokens * HEADS + head) * 2, rate_ring + (slots * HEADS + head) * 2, keeps, 2)
