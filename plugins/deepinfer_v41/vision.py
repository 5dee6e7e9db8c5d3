"""The vision encoder: from an image's pixels to the vectors of its span."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, scaled_dot_product_attention

from deepinfer_core.api import MlpWeights, Weight
from deepinfer_v41.config import VisionConfig
from deepinfer_v41.loader import Loader

_EPS = 1e-6


class VisionEncoder:
    """It takes one image at a time, so that its vectors do not depend on any other."""

    def __init__(self, load: Loader, config: VisionConfig) -> None:
        self.config = config
        self.context = load.context
        self.embed = load.plain("vision.patch_embed.proj", bias=True)
        self.blocks = [
            _Block(load.under(f"vision.blocks.{index}."), config.num_attention_heads)
            for index in range(config.num_hidden_layers)
        ]
        self.gain = load.tensor("vision.norm.weight")
        self.align_in = load.plain("aligner.w1", bias=True)
        self.align_out = load.plain("aligner.w2", bias=True)
        self.start, self.newline, self.end = (
            load.tensor(f"image_{marker}")[None] for marker in ("start", "newline", "end")
        )

    def __call__(self, pixels: Tensor) -> Tensor:
        """`pixels` is [height, width, 3] uint8 on the host, in whole patches."""
        cells = self.align(self.encode(self.patches(pixels)))
        lines = torch.cat([cells, self.newline.expand(len(cells), 1, -1)], dim=1)
        return torch.cat([self.start, lines.flatten(0, 1), self.end])

    def patches(self, pixels: Tensor) -> Tensor:
        """Return [rows, columns, 3 * patch * patch], from -1 to 1."""
        size, upload = self.config.patch_size, self.context.platform.upload
        # The model has only ever seen bfloat16 pixels, so they are rounded in float32 too.
        levels = ((torch.arange(256) / 255 - 0.5) / 0.5).bfloat16().to(self.context.dtype)
        return _squares(upload(levels)[upload(pixels).int()], size)

    def encode(self, patches: Tensor) -> Tensor:
        """Return [rows, columns, width]: each patch in the light of all the others."""
        rows, columns, _ = patches.shape
        turns = self.context.platform.upload(self._turns(rows, columns))
        z = self.embed(patches.flatten(0, 1))
        for block in self.blocks:
            z = block(z, turns)
        return self.context.backends.layer_ops.rms_norm(z, self.gain, _EPS).view(rows, columns, -1)

    def align(self, features: Tensor) -> Tensor:
        """Make one vector of the language model's width from each square of patches."""
        size, (rows, columns, _) = self.config.downsample_ratio, features.shape
        cells = _squares(pad(features, (0, 0, 0, -columns % size, 0, -rows % size)), size)
        aligned = self.align_out(gelu(self.align_in(cells.flatten(0, 1))))
        return aligned.view(*cells.shape[:2], -1)

    def _turns(self, rows: int, columns: int) -> Tensor:
        """Return [2, patches, head_dim / 2]. Half of the pairs turn by row, the rest by column."""
        pairs = self.config.hidden_size // self.config.num_attention_heads // 4
        frequencies = 1.0 / self.config.rope_theta ** (torch.arange(pairs) / pairs)
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
        angles = (places[..., None] * frequencies).flatten(1)
        return torch.stack([angles.cos(), angles.sin()])


class _Block:
    def __init__(self, load: Loader, num_heads: int) -> None:
        backends = load.context.backends
        self.norm = backends.layer_ops.rms_norm
        self.num_heads = num_heads
        self.attention_gain = load.tensor("norm1.weight")
        self.qkv = load.plain("attn.wqkv", bias=True)
        self.out = load.plain("attn.wo", bias=True)
        self.mlp_gain = load.tensor("norm2.weight")
        gate_up, down = (Weight(load.tensor(f"mlp.{name}.weight")) for name in ("w1", "w2"))
        self.mlp = backends.gemm.mlp(MlpWeights(gate_up, down))

    def __call__(self, z: Tensor, turns: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(z, self.attention_gain, _EPS)).view(len(z), 3, self.num_heads, -1)
        queries, keys, values = qkv.permute(1, 2, 0, 3)[:, None]  # [1, heads, patches, head_dim]
        heads = scaled_dot_product_attention(_rotate(queries, turns), _rotate(keys, turns), values)
        z = z + self.out(heads[0].transpose(0, 1).flatten(1))
        return z + self.mlp(self.norm(z, self.mlp_gain, _EPS))


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Channel i pairs with i + head_dim / 2, unlike in the language model."""
    (cos, sin), (low, high) = turns, x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


def _squares(grid: Tensor, size: int) -> Tensor:
    """Cut [height, width, channels] into squares, each flattened as (channel, y, x)."""
    return grid.unfold(0, size, size).unfold(1, size, size).flatten(2)
