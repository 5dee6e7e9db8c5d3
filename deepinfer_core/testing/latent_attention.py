"""Latent attention through the cache, against the form that expands every key and value."""

from __future__ import annotations

from dataclasses import astuple

import torch
from torch import Tensor

from deepinfer_core.api import Batch, LatentAttentionSpec, LatentLayer
from deepinfer_core.testing.kit import Cache, Kit, Suite, shapes
from deepinfer_core.testing.steps import StepLayout, ragged_steps, run_steps


class LatentAttentionSuite(Suite):
    kinds = ("attention",)
    features = frozenset({"latent_attention"})

    @shapes(
        small=[
            (LatentAttentionSpec(3, 40, 24, 8, 20, 0.2), 70),
            (LatentAttentionSpec(1, 16, 16, 12, 16, 0.2, interleaved=False), 150),
        ],
        real=[
            (LatentAttentionSpec(128, 512, 128, 64, 128, 0.07), 1500),
            (LatentAttentionSpec(20, 512, 192, 64, 256, 0.06), 700),
        ],
    )
    def test_latent_attention(self, kit: Kit, shape: tuple[LatentAttentionSpec, int]) -> None:
        spec, length = shape
        heads, latent, nope, rope, value, *_ = astuple(spec)
        angles = kit.random(length, rope // 2, scale=3, dtype=torch.float32)
        up = kit.random(heads, nope + value, latent, scale=latent**-0.5)
        table, gain = torch.cat([angles.cos(), angles.sin()], dim=1), 1 + kit.random(latent) / 5
        layer, attention = LatentLayer(table, gain, 1e-2, up), kit.backends.attention.latent(spec)
        widths, lengths = [latent + rope, heads * (nope + rope)], {1: length, 2: 70, 3: 9}
        inputs = {row: kit.random(count, sum(widths)) for row, count in lengths.items()}

        def step(x: Tensor, batch: Batch) -> Tensor:
            (kv, queries), cache = x.split(widths, dim=1), batch.state["kv"]
            attention.store(kv, layer, cache, batch)
            queries = queries.unflatten(1, (heads, -1))
            return attention.attend(queries, layer, cache, attention.plan(batch))

        def run(steps: list[StepLayout]) -> Tensor:
            cache = Cache(kit, {"kv": attention.cache}, attention.page_size, rows=3, length=length)
            return run_steps(
                cache, step, inputs, steps, captures_prompts=attention.captures_prompts
            )

        expected = torch.cat([_expanded(x, spec, layer) for x in inputs.values()])
        kit.assert_close(at_once := run([StepLayout(list(lengths.items()))]), expected)
        layouts = [ragged_steps(length)]
        if length > 100:  # A long chunk after a cached one, beside a decode and a whole prompt.
            rest = StepLayout([(3, 1), (1, length - 20), (2, 70)], padding=3, captured=True)
            layouts.append([StepLayout([(1, 20), (3, 8)]), rest])
        for steps in layouts:
            kit.assert_close(in_steps := run(steps), expected)
            assert not kit.invariant or torch.equal(in_steps, at_once)


def _expanded(x: Tensor, spec: LatentAttentionSpec, layer: LatentLayer) -> Tensor:
    """Return one whole sequence's [T, heads * value_dim], with no rounding on the way."""
    kv, queries = x.tensor_split([spec.latent_dim + spec.rope_dim], dim=1)
    count, nope = len(kv), spec.nope_dim
    cos, sin = layer.table[:count].chunk(2, dim=1)

    def rotate(x: Tensor) -> Tensor:
        low, high = (x[:, 0::2], x[:, 1::2]) if spec.interleaved else x.chunk(2, dim=1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=1)

    latents, shared = kv.float().split([spec.latent_dim, spec.rope_dim], dim=1)
    latents = torch.rms_norm(latents, [spec.latent_dim], layer.gain.float(), layer.eps)
    hidden = torch.ones(count, count, dtype=torch.bool, device=kv.device).triu(1)
    heads = []
    for q, up in zip(queries.float().chunk(spec.num_heads, dim=1), layer.up.float(), strict=True):
        scores = q[:, :nope] @ (latents @ up[:nope].T).T + rotate(q[:, nope:]) @ rotate(shared).T
        weights = (scores * spec.scale).masked_fill(hidden, -torch.inf).softmax(dim=1)
        heads.append(weights @ (latents @ up[nope:].T))
    return torch.cat(heads, dim=1).to(kv.dtype)
