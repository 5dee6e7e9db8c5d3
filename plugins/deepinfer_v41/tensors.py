"""The tensors of the released format, by name."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from deepinfer_core.api import TensorSpec
from deepinfer_v41.config import TILE, Config, TextConfig, VisionConfig

Listing = Iterator[tuple[str, TensorSpec]]


def layer_prefix(text: TextConfig, layer: int) -> str:
    """Draft stages count on from the last layer."""
    stage = layer - text.num_hidden_layers
    return f"layers.{layer}." if stage < 0 else f"mtp.{stage}."


def manifest(config: Config) -> dict[str, TensorSpec]:
    text, d = config.text, config.text.hidden_size
    tensors = {
        "embed.weight": _bf16(text.vocab_size, d),
        "norm.weight": _bf16(d),
        "head.weight": _bf16(text.vocab_size, d),
    }
    for layer in range(text.num_hidden_layers + text.num_nextn_predict_layers):
        prefix = layer_prefix(text, layer)
        tensors.update((prefix + name, spec) for name, spec in _layer(config, layer))
    if text.num_nextn_predict_layers:
        tensors.update(_draft_heads(text))
    if config.vision:
        tensors.update(_vision(config.vision, d))
    return tensors


def _layer(config: Config, layer: int) -> Listing:
    text = config.text
    d, n = text.hidden_size, text.hc_mult
    for sublayer in ("attn", "ffn"):
        yield f"hc_{sublayer}_fn", _f32(n * (n + 2), n * d)
        yield f"hc_{sublayer}_base", _f32(n * (n + 2))
        yield f"hc_{sublayer}_scale", _f32(3)
        yield f"{sublayer}_norm.weight", _bf16(d)
    yield from _attention(text, layer)

    experts, _ = text.experts(layer)
    yield "ffn.gate.weight", _bf16(experts, d)
    yield "ffn.gate.bias", _f32(experts)
    if config.vision:
        yield "ffn.gate.bias_vl", _f32(experts)
    routed = _fp4 if config.quantization.expert_dtype == "fp4" else _fp8
    width = text.moe_intermediate_size
    for name, shape in {"w1": (width, d), "w2": (d, width), "w3": (width, d)}.items():
        yield from _fp8(f"ffn.shared_experts.{name}", *shape)
        parts = [(part, replace(spec, of_experts=experts)) for part, spec in routed(name, *shape)]
        for expert in range(experts):
            yield from ((f"ffn.experts.{expert}.{part}", spec) for part, spec in parts)

    if layer in text.engram_layer_ids:
        rows = text.engram_num_embeddings[text.engram_layer_ids.index(layer)]
        row = text.engram_head_dim
        yield "engram.embed.weight", TensorSpec((rows, row), "F8_E4M3", on_host=True)
        yield "engram.embed.scale", TensorSpec((rows, row // TILE), "F8_E8M0", on_host=True)
        yield from _fp8("engram.wkv", (n + 1) * d, text.engram_columns * row)
        yield "engram.q_weight", _bf16(n, d)
        yield "engram.k_weight", _bf16(n, d)


def _attention(text: TextConfig, layer: int) -> Listing:
    d, rank, head = text.hidden_size, text.q_lora_rank, text.head_dim
    heads, bottleneck = text.num_attention_heads, text.o_groups * text.o_lora_rank
    yield "attn.attn_sink", _f32(heads)
    yield from _fp8("attn.wq_a", rank, d)
    yield "attn.q_norm.weight", _bf16(rank)
    yield from _fp8("attn.wq_b", heads * head, rank)
    yield from _fp8("attn.wkv", head, d)
    yield "attn.kv_norm.weight", _bf16(head)
    yield from _fp8("attn.wo_a", bottleneck, heads * head // text.o_groups)
    yield from _fp8("attn.wo_b", d, bottleneck)
    if layer in text.kv_source_layer_ids:
        yield "attn.compressor.wkv.weight", _bf16(head, d)
        if text.ratio(layer) > 1:
            yield "attn.compressor.wgate.weight", _bf16(head, d)
        yield "attn.compressor.norm.weight", _bf16(head)
        yield "attn.indexer.wk.weight", _bf16(text.index_head_dim, head)
        yield "attn.indexer.k_norm.weight", _bf16(text.index_head_dim)
    if layer in text.index_source_layer_ids:
        yield from _fp8("attn.indexer.wq_b", text.index_n_heads * text.index_head_dim, rank)
        yield "attn.indexer.weights_proj.weight", _bf16(text.index_n_heads, d)


def _draft_heads(text: TextConfig) -> Listing:
    d, rank = text.hidden_size, text.dspark_markov_rank
    last = f"mtp.{text.num_nextn_predict_layers - 1}"
    yield from _fp8("mtp.0.main_proj", d, len(text.dspark_target_layer_ids) * d)
    yield "mtp.0.main_norm.weight", _bf16(d)
    yield f"{last}.norm.weight", _bf16(d)
    yield f"{last}.markov_head.embed.weight", _bf16(text.vocab_size, rank)
    yield f"{last}.markov_head.head.weight", _bf16(text.vocab_size, rank)
    yield f"{last}.confidence_head.proj.weight", _bf16(1, d + rank)


def _vision(vision: VisionConfig, d: int) -> Listing:
    width, inner = vision.hidden_size, vision.intermediate_size
    yield from _biased("vision.patch_embed.proj", width, 3 * vision.patch_size**2)
    for index in range(vision.num_hidden_layers):
        block = f"vision.blocks.{index}"
        yield f"{block}.norm1.weight", _bf16(width)
        yield from _biased(f"{block}.attn.wqkv", 3 * width, width)
        yield from _biased(f"{block}.attn.wo", width, width)
        yield f"{block}.norm2.weight", _bf16(width)
        yield f"{block}.mlp.w1.weight", _bf16(2 * inner, width)
        yield f"{block}.mlp.w2.weight", _bf16(width, inner)
    yield "vision.norm.weight", _bf16(width)
    yield from _biased("aligner.w1", d, width * vision.downsample_ratio**2)
    yield from _biased("aligner.w2", d, d)
    for marker in ("image_start", "image_end", "image_newline"):
        yield marker, _bf16(d)


def _bf16(*shape: int) -> TensorSpec:
    return TensorSpec(shape, "BF16")


def _f32(*shape: int) -> TensorSpec:
    return TensorSpec(shape, "F32")


def _biased(name: str, rows: int, columns: int) -> Listing:
    yield f"{name}.weight", _bf16(rows, columns)
    yield f"{name}.bias", _bf16(rows)


def _fp8(name: str, rows: int, columns: int) -> Listing:
    yield f"{name}.weight", TensorSpec((rows, columns), "F8_E4M3")
    yield f"{name}.scale", TensorSpec((rows // TILE, columns // TILE), "F8_E8M0")


def _fp4(name: str, rows: int, columns: int) -> Listing:
    yield f"{name}.weight", TensorSpec((rows, columns // 2), "I8")
    yield f"{name}.scale", TensorSpec((rows, columns // TILE), "F8_E8M0")
