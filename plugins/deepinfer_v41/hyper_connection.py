"""The residual is several streams. A hyper-connection leads from them into a sublayer, and back."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from deepinfer_core.api import BuildContext, Cost, HyperConnectionSpec, Residual, Work
from deepinfer_core.layers import Module, Parameter
from deepinfer_v41.config import TextConfig


class HyperConnection(Module):
    """That of the `sublayer` (attn or ffn) of the layer `name`, with the norm on its input."""

    features = frozenset({"hyper_connections"})

    def __init__(self, text: TextConfig, name: str, sublayer: str) -> None:
        n, d = text.hc_mult, text.hidden_size
        own, mixes = f"{name}.hc_{sublayer}", n * (n + 2)
        self.text = text
        self.projection = Parameter(f"{own}_fn", mixes, n * d, stored="F32", dtype=torch.float32)
        self.base = Parameter(f"{own}_base", mixes, stored="F32", dtype=torch.float32)
        self.scales = Parameter(f"{own}_scale", 3, stored="F32", dtype=torch.float32)
        self.gain = Parameter(f"{name}.{sublayer}_norm.weight", d, stored="BF16")

    def bind(self, context: BuildContext) -> None:
        spec = HyperConnectionSpec(
            projection=self.projection.data,
            base=self.base.data,
            scales=self.scales.data,
            gain=self.gain.data,
            iterations=self.text.hc_sinkhorn_iters,
            eps=self.text.hc_eps,
            norm_eps=self.text.rms_norm_eps,
        )
        ops = context.backends.layer_ops
        kernels = ops.hyper_connection(spec)
        self.enter, self.leave, self.cross = kernels.enter, kernels.leave, kernels.cross
        self.collapse = ops.collapse

    def cost(self, work: Work, rows: int) -> Cost:
        mixes, width = self.projection.spec.shape
        return Cost(2 * mixes * width * rows, 4 * mixes * width)


class Streams:
    """The residual of one pass: [T, n, d] streams, and the [T, n] weights that collapse them.

    A sublayer's output joins the streams on the way into the next, in one pass over them.
    """

    _residual: Residual
    """The streams as they entered the latest sublayer, and its coefficients."""

    def __init__(self, vectors: Tensor, count: int) -> None:
        """Every stream begins as a token's vector, and the first sublayer reads the first."""
        pre = vectors.new_zeros((len(vectors), count), dtype=torch.float32)
        pre[:, 0].fill_(1)
        self._joined: tuple[Tensor, Tensor] | None = vectors[:, None].repeat(1, count, 1), pre
        self._output: Tensor | None = None

    def enter(self, connection: HyperConnection) -> Tensor:
        """Return the [T, d] input of the connection's sublayer."""
        if self._joined:
            x, self._residual = connection.enter(*self._joined)
        else:
            assert self._output is not None
            x, self._residual = connection.cross(self._output, self._residual)
        self._joined = self._output = None
        return x

    def add(self, output: Tensor) -> None:
        """Take the output of the sublayer that was entered."""
        self._output = output

    def update(self, connection: HyperConnection, change: Callable[[Tensor], Tensor]) -> None:
        """Between two sublayers, replace the streams by a function of them."""
        streams, pre = self._join(connection)
        self._joined = change(streams), pre

    def collapse(self, connection: HyperConnection) -> Tensor:
        """Return [T, d], after the last sublayer."""
        return connection.collapse(*self._join(connection))

    def mean(self, connection: HyperConnection) -> Tensor:
        """Return the [T, d] mean of the streams as they entered the sublayer."""
        pre = self._residual.pre
        return connection.collapse(self._residual.streams, torch.full_like(pre, 1 / pre.shape[1]))

    def keep(self, tokens: Tensor) -> None:
        """Within a sublayer or right after it, go on with only these tokens."""
        if self._output is not None:
            self._output = self._output[tokens]
        self._residual = Residual(*(tensor[tokens] for tensor in vars(self._residual).values()))

    def _join(self, connection: HyperConnection) -> tuple[Tensor, Tensor]:
        if self._joined:
            return self._joined
        assert self._output is not None
        output, self._output = self._output, None
        return connection.leave(output, self._residual), self._residual.pre
