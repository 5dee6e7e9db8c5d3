"""The sampler's noise: a pure function of stream, position and token id.

With mix() the output function of SplitMix64 and all arithmetic modulo 2^64:

    bits = mix(mix(stream + position * GOLDEN) + token * GOLDEN)
    v    = ((bits >> 1) + 1/2) / 2^63
    g    = -log(-log(1 - v))

An unlikely token wins only when v is tiny, and that is where float32 is finest. The usual
-log(-log(u)) on a 24-bit u has no such tail, which biases a draw from a large vocabulary.
"""

from __future__ import annotations

import torch
from torch import Tensor

# As signed numbers, because PyTorch has no unsigned 64-bit arithmetic.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
FIRST_FACTOR = 0xBF58476D1CE4E5B9 - 2**64
SECOND_FACTOR = 0x94D049BB133111EB - 2**64
BELOW_ONE = 1 - 2**-24


def gumbel(streams: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """Return [D, vocabulary] float32 standard Gumbel noise."""
    keys = _mix(streams + positions * GOLDEN)
    bits = _mix(keys[:, None] + torch.arange(vocab_size, device=keys.device) * GOLDEN)
    v = ((_shift(bits, 1).float() + 0.5) * 2**-63).clamp(max=BELOW_ONE)
    return -torch.log(-torch.log1p(-v))


def _mix(z: Tensor) -> Tensor:
    z = (z ^ _shift(z, 30)) * FIRST_FACTOR
    z = (z ^ _shift(z, 27)) * SECOND_FACTOR
    return z ^ _shift(z, 31)


def _shift(z: Tensor, bits: int) -> Tensor:
    """Shift right, filling with zeros."""
    return (z >> bits) & ((1 << 64 - bits) - 1)
