"""The vision encoder: from an image's pixels to the vectors of its span."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, scaled_dot_product_attention

from deepinfer_core.api import BuildContext
from deepinfer_core.layers import MLP, Linear, Matrix, Module, Parameter, RMSNorm
from deepinfer_v41.config import VisionConfig
from deepinfer_v41.formats import BF16

_EPS = 1e-6


class VisionEncoder(Module):
    """It takes one image at a time, so that its vectors do not depend on any other."""

    def __init__(self, config: VisionConfig, d: int) -> None:
        self.config, width = config, config.hidden_size
        self.embed = _biased("vision.patch_embed.proj", 3 * config.patch_size**2, width)
        self.blocks = [
            _Block(config, f"vision.blocks.{index}") for index in range(config.num_hidden_layers)
        ]
        self.norm = RMSNorm("vision.norm", width, _EPS, stored="BF16")
        self.align_in = _biased("aligner.w1", width * config.downsample_ratio**2, d)
        self.align_out = _biased("aligner.w2", d, d)
        self.markers = Parameter(["image_start", "image_newline", "image_end"], d, stored="BF16")

    def bind(self, context: BuildContext) -> None:
        self._upload, self._dtype = context.platform.upload, context.dtype

    def rebind(self, context: BuildContext) -> bool:
        return True

    def __call__(self, pixels: Tensor) -> Tensor:
        """`pixels` is [height, width, 3] uint8 on the host, in whole patches."""
        cells = self.align(self.encode(self.patches(pixels)))
        start, newline, end = self.markers.data.view(3, 1, -1)
        lines = torch.cat([cells, newline.expand(len(cells), 1, -1)], dim=1)
        return torch.cat([start, lines.flatten(0, 1), end])

    def patches(self, pixels: Tensor) -> Tensor:
        """Return [rows, columns, 3 * patch * patch], from -1 to 1."""
        size, upload = self.config.patch_size, self._upload
        # The model has only ever seen bfloat16 pixels, so they are rounded in float32 too.
        levels = ((torch.arange(256) / 255 - 0.5) / 0.5).bfloat16().to(self._dtype)
        return _squares(upload(levels)[upload(pixels).int()], size)

    def encode(self, patches: Tensor) -> Tensor:
        """Return [rows, columns, width]: each patch in the light of all the others."""
        rows, columns, _ = patches.shape
        turns = self._upload(self._turns(rows, columns))
        z = self.embed(patches.flatten(0, 1))
        for block in self.blocks:
            z = block(z, turns)
        return self.norm(z).view(rows, columns, -1)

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


class _Block(Module):
    def __init__(self, config: VisionConfig, name: str) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.num_heads = config.num_attention_heads
        self.attention_norm = RMSNorm(f"{name}.norm1", width, _EPS, stored="BF16")
        self.qkv = _biased(f"{name}.attn.wqkv", width, 3 * width)
        self.out = _biased(f"{name}.attn.wo", width, width)
        self.mlp_norm = RMSNorm(f"{name}.norm2", width, _EPS, stored="BF16")
        gate_up = Matrix(width, {f"{name}.mlp.w1": 2 * inner}, BF16)
        self.mlp = MLP(gate_up, Matrix(inner, {f"{name}.mlp.w2": width}, BF16))

    def __call__(self, z: Tensor, turns: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(z)).view(len(z), 3, self.num_heads, -1)
        queries, keys, values = qkv.permute(1, 2, 0, 3)[:, None]  # [1, heads, patches, head_dim]
        heads = scaled_dot_product_attention(_rotate(queries, turns), _rotate(keys, turns), values)
        z = z + self.out(heads[0].transpose(0, 1).flatten(1))
        return z + self.mlp(self.mlp_norm(z))


def _biased(name: str, in_features: int, out_features: int) -> Linear:
    return Linear(in_features, {name: out_features}, bias=True, stored="BF16")


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Channel i pairs with i + head_dim / 2, unlike in the language model."""
    (cos, sin), (low, high) = turns, x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


def _squares(grid: Tensor, size: int) -> Tensor:
    """Cut [height, width, channels] into squares, each flattened as (channel, y, x)."""
    return grid.unfold(0, size, size).unfold(1, size, size).flatten(2)
