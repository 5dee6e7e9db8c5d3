"""A residual of several streams, and the two things that write to it: sublayers and Engram.

`round` is to the streams' type, and arithmetic between two roundings is float32.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from deepinfer_core.api.batch import Batch

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class HyperConnectionSpec:
    """The weights of one sublayer's connection to n streams of width d."""

    projection: Tensor
    """[2n + n * n, n * d] float32. Its rows give pre, post, and then comb row by row."""
    base: Tensor
    """[2n + n * n] float32"""
    scales: Tensor
    """[3] float32: for pre, post and comb."""
    gain: Tensor
    """[d] Of the norm on the sublayer's input."""
    iterations: int
    eps: float
    norm_eps: float


@dataclass(frozen=True)
class Residual:
    """The streams as they entered a sublayer, and the float32 coefficients that it made of them."""

    streams: Tensor
    """[T, n, d]"""
    pre: Tensor
    """[T, n] Collapses the streams for the *next* sublayer."""
    post: Tensor
    """[T, n]"""
    comb: Tensor
    """[T, n, n] From stream, to stream."""


class HyperConnection(ABC):
    """The way into one sublayer and out of it. All tensors are contiguous."""

    @abstractmethod
    def enter(self, streams: Tensor, pre: Tensor) -> tuple[Tensor, Residual]:
        """Return the sublayer's [T, d] input, and what `leave` needs.

        The input is `rms_norm(collapse(streams, pre), gain, norm_eps)`, by the `pre` given. With x
        a token's streams end to end, m = `projection @ x / sqrt(mean(x ** 2) + norm_eps)`, and
        each part of m times its scale plus its base:

            pre  = sigmoid(.) + eps
            post = 2 * sigmoid(.)
            comb = softmax(., over `to`) + eps

        comb is then divided by (its sum over `from` + eps), and `iterations - 1` times more by
        (its sum over `to` + eps) and by (its sum over `from` + eps), in turn.
        """

    @abstractmethod
    def leave(self, output: Tensor, residual: Residual) -> Tensor:
        """Return new streams: k is `round(post[k] * output + sum(comb[j, k] * streams[j]))`.

        It uses no weights, and may overwrite `residual.streams`.
        """

    def cross(self, output: Tensor, residual: Residual) -> tuple[Tensor, Residual]:
        """Leave the sublayer before and enter this one. Fused, it must give the same bits."""
        return self.enter(self.leave(output, residual), residual.pre)


@dataclass(frozen=True)
class EngramSpec:
    """One layer's table of hashed n-grams."""

    token_map: Tensor
    """[vocabulary] int64, on the device. Tokens that differ only in case or the like map alike."""
    pad: int
    """The mapped value that stands for no token."""
    multipliers: tuple[int, ...]
    """One for each token of the longest n-gram, newest first. Their products fit int64."""
    primes: tuple[tuple[int, ...], ...]
    """For each n from 2 up, one modulus for each head. Laid end to end they give the columns."""
    table: Tensor
    """[sum of primes, width] uint8: E4M3. It is a file mapping on the host, of up to 100 GB."""
    scales: Tensor
    """[sum of primes, width / 32] uint8: E8M0, one for each run of 32 in a row. Also mapped."""
    gain: Tensor
    """[n, d] float32, on the device: the product of the query's and the key's gain."""
    eps: float
    dtype: torch.dtype


class Engram(ABC):
    capturable: bool = True
    """False if this table, unlike what the backend offered, can be read only by waiting."""

    @abstractmethod
    def hash(self, batch: Batch) -> Tensor:
        """Return [T, columns] int64: each token's rows of the table.

        For a token at t, v[k] is the mapped `history` at t - k, or `pad` if t - k is negative or
        any position from t - k to t holds media. An n-gram's hash is the xor of
        `v[k] * multipliers[k]` over k < n. A column's row is its hash modulo its prime, plus the
        primes of all the columns before it.
        """

    @abstractmethod
    def fetch(self, rows: Tensor) -> Callable[[], Tensor]:
        """Start to read rows, and return what gives them: [T, columns * width], dequantised.

        The model calls this first in a step, and the result once, as late as it can. The reads may
        run on another stream in between.
        """

    @abstractmethod
    def gate(self, streams: Tensor, keys_value: Tensor, is_media: Tensor) -> Tensor:
        """Return the [T, n, d] streams with a value added. They may be overwritten.

        `keys_value` is [T, n + 1, d]: a key for each stream, then the value. Where the bool [T]
        `is_media` is set nothing changes. With rms(x) = `sqrt(mean(x ** 2) + eps)`:

            s      = sum(stream * gain * key) / (rms(stream) * rms(key) * sqrt(d))
            stream = round(stream + sigmoid(copysign(sqrt(max(abs(s), 1e-6)), s)) * value)
        """
