"""Dense attention through the cache, under each way in which the engine may cut up sequences."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from deepinfer_core.api import DENSE_FEATURES, AttentionBackend, Batch, DenseAttentionSpec, Rotary
from deepinfer_core.testing.kit import Cache, Kit, Suite, shapes
from deepinfer_core.testing.steps import StepLayout, ragged_steps, run_steps


class DenseAttentionSuite(Suite):
    kinds = ("attention",)

    @shapes(
        small=[(6, 2, 32, 150), (2, 2, 16, 70)],
        real=[(32, 8, 128, 5000), (16, 8, 64, 700), (9, 3, 64, 700), (28, 4, 128, 700)],
    )
    def test_dense_attention(self, kit: Kit, shape: tuple[int, int, int, int]) -> None:
        heads, kv_heads, head_dim, length = shape
        _check(kit, DenseAttentionSpec(heads, kv_heads, head_dim, 2 * head_dim**-0.5), length)


class AttentionVariantsSuite(Suite):
    kinds = ("attention",)
    features = DENSE_FEATURES | {"dense_attention"}
    special_features = DENSE_FEATURES

    @shapes(
        small=[
            (DenseAttentionSpec(2, 1, 32, 0.3, rotary_dim=12, softcap=2, value_norm=True), 70),
            (DenseAttentionSpec(4, 2, 16, 0.5, window=21, sinks=True), 150),
        ],
        real=[
            (DenseAttentionSpec(64, 8, 64, 0.2, window=128, sinks=True), 700),
            (DenseAttentionSpec(64, 8, 64, 0.2, sinks=True), 700),
            (DenseAttentionSpec(32, 8, 128, 0.1, window=4096), 5000),
            (DenseAttentionSpec(16, 8, 256, 0.1, window=1024, softcap=50), 1500),
            (DenseAttentionSpec(32, 4, 512, 0.05, value_norm=True), 700),
            (DenseAttentionSpec(16, 2, 256, 0.1, rotary_dim=64), 700),
            (DenseAttentionSpec(96, 8, 128, 0.1, rotary_dim=64), 700),
        ],
    )
    def test_variant(self, kit: Kit, shape: tuple[DenseAttentionSpec, int]) -> None:
        _check(kit, *shape, briefly=kit.device.type == "cpu")

    def test_queries_alone(self, kit: Kit) -> None:
        attention = kit.backends.attention.dense(DenseAttentionSpec(3, 1, 32, 1))
        cache = Cache(kit, {"kv": attention.cache}, attention.page_size, rows=1, length=9)
        batch, qkv = cache.batch([(1, 9)]), kit.random(9, 5, 32)
        table, gains = kit.random(9, 32, dtype=torch.float32), kit.random(2, 32)
        rotary = Rotary(table, gains[0], gains[1], eps=1e-6)
        alone = attention.rotate(qkv[:, :3].clone(), rotary, batch)
        kit.assert_close(alone, attention.store(qkv, rotary, batch.state["kv"], batch))


def _check(kit: Kit, spec: DenseAttentionSpec, length: int, *, briefly: bool = False) -> None:
    """`briefly` is for Triton's interpreter. It leaves out the runs that others largely repeat."""
    lengths, heads = {1: length, 2: 70, 3: 9}, spec.num_heads + 2 * spec.num_kv_heads
    inputs = {row: kit.random(n, heads, spec.head_dim) for row, n in lengths.items()}
    pairs = (spec.rotary_dim or spec.head_dim) // 2
    angles = kit.random(length, pairs, scale=3, dtype=torch.float32)
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    gains = 1 + kit.random(2, spec.head_dim, scale=0.2)
    whole = [StepLayout(list(lengths.items()))]
    sinks = kit.random(spec.num_heads, scale=3, dtype=torch.float32) if spec.sinks else None

    normed = Rotary(table, gains[0], gains[1], eps=1e-6)
    for rotary in [normed] if briefly else [Rotary(table), normed]:
        run = partial(_run, kit, spec, rotary, sinks, inputs)
        expected = run(kit.reference.attention, whole)
        kit.assert_close(ragged := run(kit.backends.attention, ragged_steps(length)), expected)
        if kit.invariant or not briefly:
            kit.assert_close(at_once := run(kit.backends.attention, whole), expected)
            assert not kit.invariant or torch.equal(ragged, at_once)


def _run(
    kit: Kit,
    spec: DenseAttentionSpec,
    rotary: Rotary,
    sinks: Tensor | None,
    inputs: dict[int, Tensor],
    backend: AttentionBackend,
    steps: list[StepLayout],
) -> Tensor:
    """Return the outputs of all the sequences, one after the other."""
    attention = backend.dense(spec)
    length = max(len(qkv) for qkv in inputs.values())
    cache = Cache(kit, {"kv": attention.cache}, attention.page_size, rows=3, length=length)
    kv = cache.rows.state["kv"]
    if spec.window:
        kv = torch.stack([kv, kv], dim=1)[:, 1]  # Its pages lie apart.

    def step(qkv: Tensor, batch: Batch) -> Tensor:
        out = attention.store_and_attend(qkv, rotary, kv, batch, attention.plan(batch), sinks)
        if spec.window:  # The engine gives the pages behind it to others.
            for row, end in zip(batch.rows.tolist(), batch.seq_lens.tolist(), strict=True):
                behind = max(0, end + 1 - spec.window) // attention.page_size
                kv.view(torch.uint8)[batch.page_table[row, :behind].long()] = 0xFF
        return out

    return run_steps(cache, step, inputs, steps, captures_prompts=attention.captures_prompts)
