"""V4.1's compressor in TileLang: pooling with its ring, and quantising with the cache write.

Each function returns a program for one shape, in which a block takes one token. The programs use
nothing that only a GPU has, so TileLang's CPU target can run them too. They read the records of
`v41.places`, and write the bytes of `v41.entries`. An activation comes as a flat span and a stride.
"""

# TileLang reads the annotations of a program as values, so they must be evaluated.
# mypy: disable-error-code="valid-type"

from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
import tilelang.language as T

from deepinfer_nvidia.v41.entries import entry_words, key_words, padded_width
from deepinfer_nvidia.v41.packing import SHRINK
from deepinfer_nvidia.v41.places import FIELDS

THREADS, LANES = 128, 32
POSITION, ROW, BEFORE, AFTER = range(4)

# The CPU target has no bfloat16, and allows only one buffer of the default, dynamic kind.
BFLOAT16 = T.uint16
_shared = partial(T.alloc_shared, scope="shared")


def pool(width: int, ratio: int, ring: int) -> Any:
    """`SparseAttention.pool`. Only a sequence's first group in the batch reads the ring, so the
    block that closes that group can also write it, and no second launch is needed."""
    count, rows, span = map(T.dynamic, ("count", "rows", "span"))
    padded = padded_width(width)

    @T.prim_func
    def pool_and_keep(
        projected: T.Tensor((span,), T.float32),
        stride: T.int32,
        gain: T.Tensor((width,), BFLOAT16),
        places: T.Tensor((count, FIELDS.value), T.int32),
        pending: T.Tensor((rows, ring, 2 * width), T.float32),
        out: T.Tensor((count, width), BFLOAT16),
        eps: T.float32,
    ) -> None:
        with T.Kernel(count, threads=THREADS) as block:
            group = _shared((ratio, 2 * width), T.float32)
            latent = _shared((padded,), T.float32)
            token, row = T.int64(block), T.int64(places[block, ROW])
            position = places[block, POSITION]
            before, after = places[block, BEFORE], places[block, AFTER]
            ends = position % ratio == ratio - 1

            if after >= 0 and ends:
                for back, channel in T.Parallel(ratio, 2 * width):
                    if back <= before:
                        group[back, channel] = projected[(token - back) * stride + channel]
                    else:
                        group[back, channel] = pending[row, (position - back) % ring, channel]
                for channel in T.Parallel(padded):
                    latent[channel] = 0
                    if channel < width:
                        scores = [group[back, width + channel] for back in range(ratio)]
                        values = [group[back, channel] for back in range(ratio)]
                        latent[channel] = _rounded(_softmax_sum(scores, values))
                _normalize(latent, gain, eps)
                for channel in T.Parallel(width):
                    out[token, channel] = _narrow(latent[channel])

            if after >= 0 and before <= position % ratio and (ends or after == 0):
                for back, channel in T.Parallel(ring, 2 * width):
                    if back <= before + after:
                        value = projected[(token + after - back) * stride + channel]
                        pending[row, (position + after - back) % ring, channel] = value

    return pool_and_keep


def store_global(width: int, key_width: int, rope: int, ratio: int, per_page: int) -> Any:
    """`SparseAttention.store_global`."""
    count, pages, positions = map(T.dynamic, ("count", "pages", "positions"))
    latent_span, key_span = map(T.dynamic, ("latent_span", "key_span"))
    padded, key_padded = padded_width(width), padded_width(key_width)

    @T.prim_func
    def quantize_and_store(
        latents: T.Tensor((latent_span,), BFLOAT16),
        latent_stride: T.int32,
        keys: T.Tensor((key_span,), BFLOAT16),
        key_stride: T.int32,
        key_gain: T.Tensor((key_width,), BFLOAT16),
        rotary: T.Tensor((positions, rope), T.float32),
        places: T.Tensor((count, FIELDS.value), T.int32),
        slots: T.Tensor((count,), T.int64),
        entries: T.Tensor((pages, per_page * entry_words(padded)), T.int32),
        index_keys: T.Tensor((pages, per_page * key_words(key_padded)), T.int32),
        eps: T.float32,
    ) -> None:
        with T.Kernel(count, threads=THREADS) as block:
            latent = _shared((padded,), T.float32)
            key = _shared((key_padded,), T.float32)
            token, position = T.int64(block), places[block, POSITION]
            page, within = slots[block] // ratio // per_page, slots[block] // ratio % per_page

            if places[block, AFTER] >= 0 and position % ratio == ratio - 1:
                _load_row(latent, latents, token * latent_stride, width)
                _load_row(key, keys, token * key_stride, key_width)
                _normalize(key, key_gain, eps)
                _rotate(latent, width, rotary, position + 1 - ratio)
                _rotate(key, key_width, rotary, position + 1 - ratio)
                _store_entry(latent, entries, page, within * entry_words(padded))
                _store_key(key, index_keys, page, within, per_page)

    return quantize_and_store


@T.macro
def _load_row(x: Any, source: Any, start: Any, width: int) -> None:
    for channel in T.Parallel(x.shape[0]):
        x[channel] = 0
        if channel < width:
            x[channel] = _widen(source[start + channel])


@T.macro
def _normalize(x: Any, gain: Any, eps: Any) -> None:
    # TileLang's own reductions need another kind of buffer on each target.
    size = int(x.shape[0])
    squares = _shared((LANES,), T.float32)
    for lane in T.Parallel(LANES):
        squares[lane] = _sum([x[at + lane] * x[at + lane] for at in range(0, size, LANES)])
    for channel in T.Parallel(gain.shape[0]):
        total = _sum([squares[lane] for lane in range(LANES)])
        normed = x[channel] / T.sqrt(total / gain.shape[0] + eps)
        x[channel] = _rounded(normed * _widen(gain[channel]))


@T.macro
def _rotate(x: Any, width: int, rotary: Any, position: Any) -> None:
    pairs = rotary.shape[1] // 2
    for pair in T.Parallel(pairs):
        at = width - 2 * pairs + 2 * pair
        u, v, cos, sin = x[at], x[at + 1], rotary[position, pair], rotary[position, pairs + pair]
        x[at] = _rounded(u * cos - v * sin)
        x[at + 1] = _rounded(u * sin + v * cos)


@T.macro
def _store_entry(x: Any, out: Any, page: Any, start: Any) -> None:
    size = x.shape[0]
    scale_codes = _shared((size // 16,), T.uint32)
    for run in T.Parallel(size // 16):
        least = T.max(_peak(x, 16 * run, 16), 6 * 2.0**-9) / 6
        code, scale = _nearest(least, 3, -6, 448)
        scale_codes[run] = code
        for channel in T.serial(16):
            x[16 * run + channel] /= scale
    for word in T.Parallel(size // 8):
        out[page, start + word] = _code_word(x, word % 4 * (size // 4) + word // 4 * 8, 2)
    for word in T.Parallel(size // 64):
        out[page, start + size // 8 + word] = _byte_word(scale_codes, word, size // 64)


@T.macro
def _store_key(x: Any, out: Any, page: Any, within: Any, per_page: int) -> None:
    size = x.shape[0]
    scale_codes = _shared((size // 32,), T.uint32)
    for run in T.Parallel(size // 32):
        least = T.max(_peak(x, 32 * run, 32), _exact(6 * 2.0**-126)) * _exact(1 / 6)
        code = (_bits(least) + 0x7FFFFF) >> 23
        scale_codes[run] = T.min(code + (126 - SHRINK.value), 255)
        for channel in T.serial(32):
            x[32 * run + channel] *= _float((254 - code) << 23)
    for word in T.Parallel(size // 8):
        first = word // 16 * 128 + word % 4 * 32 + word % 16 // 4 * 2
        out[page, within * (size // 8) + word] = _code_word(x, first, 8)
    for word in T.Parallel(size // 128):
        place = per_page * (size // 8) + within * (size // 128) + word
        out[page, place] = _byte_word(scale_codes, 4 * word, 1)


# The rest are plain functions, which build expressions.
def _bits(x: Any) -> Any:
    return T.reinterpret(x, T.uint32)


def _float(bits: Any) -> Any:
    return T.reinterpret(bits, T.float32)


def _exact(number: float) -> Any:
    """The CPU target would write it with only seven digits."""
    return _float(T.uint32(int(np.float32(number).view(np.uint32))))


def _size(x: Any) -> Any:
    return _float(_bits(x) & 0x7FFFFFFF)


def _narrow(x: Any) -> Any:
    return T.cast((_bits(x) + 0x7FFF + (_bits(x) >> 16 & 1)) >> 16, BFLOAT16)


def _widen(x: Any) -> Any:
    return _float(T.cast(x, T.uint32) << 16)


def _rounded(x: Any) -> Any:
    return _widen(_narrow(x))


def _sum(terms: list[Any]) -> Any:
    return reduce(add, terms)


def _softmax_sum(scores: list[Any], values: list[Any]) -> Any:
    masses = [T.exp(score - reduce(T.max, scores)) for score in scores]
    return _sum([value * (mass / _sum(masses)) for value, mass in zip(values, masses, strict=True)])


def _peak(x: Any, first: Any, count: int) -> Any:
    return reduce(T.max, (_size(x[first + channel]) for channel in range(count)))


def _nearest(size: Any, mantissa: int, least_exponent: int, most: float) -> tuple[Any, Any]:
    """Return the code and the value of the nearest number of a small format, for `size` >= 0."""
    size, least = T.min(size, most), (127 + least_exponent) << 23
    exponent = T.max(_bits(size) & 0x7F800000, least)
    # The last bit of this number is one step of the format, so adding it rounds to even.
    carrier = exponent + ((23 - mantissa) << 23)
    total = _bits(size + _float(carrier))
    code = total - carrier + ((exponent - least) >> (23 - mantissa))
    return code, _float(total) - _float(carrier)


def _code_word(x: Any, first: Any, step: int) -> Any:
    """Return the E2M1 codes of four pairs of channels, `step` apart, as `packing.arrange` would."""
    word = T.uint32(0)
    for pair, (size_at, sign_at) in enumerate([(6, 15), (3, 12), (0, 13), (9, 14)]):
        for half in range(2):
            value = x[first + pair * step + half]
            size, sign = _nearest(_size(value), 1, 0, 6)[0], _bits(value) >> 31
            word |= (size << size_at | sign << sign_at) << 16 * half
    return T.reinterpret(word, T.int32)


def _byte_word(codes: Any, first: Any, step: int) -> Any:
    return T.reinterpret(_sum([codes[first + i * step] << 8 * i for i in range(4)]), T.int32)
