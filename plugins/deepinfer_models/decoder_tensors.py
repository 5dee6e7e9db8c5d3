"""The names and shapes of the tensors in a Llama, Qwen or Granite checkpoint."""

from __future__ import annotations

from deepinfer_core.api import TensorSpec
from deepinfer_models.decoder_config import DecoderConfig, Family

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"


def manifest(config: DecoderConfig, family: Family) -> dict[str, TensorSpec]:
    table = TensorSpec((config.vocab_size, config.hidden_size))
    specs = {EMBEDDING: table, FINAL_NORM: TensorSpec((config.hidden_size,))}
    if not config.tie_word_embeddings:
        specs[HEAD] = table
    for index in range(config.num_hidden_layers):
        specs |= LayerTensors(config, family, index).specs
    return specs


class LayerTensors:
    """One layer's tensors by their role. Those in one list are loaded as one."""

    def __init__(self, config: DecoderConfig, family: Family, index: int) -> None:
        self.config = config
        self.specs: dict[str, TensorSpec] = {}

        def add(name: str, *shape: int) -> str:
            routed = name.startswith("mlp.experts.") or name.endswith("put_linear.weight")
            name = f"model.layers.{index}.{name}"
            self.specs[name] = TensorSpec(shape, of_experts=config.num_experts * routed)
            return name

        d, head_dim = config.hidden_size, config.head_dim
        self.attention_norm = add("input_layernorm.weight", d)
        self.feed_forward_norm = add("post_attention_layernorm.weight", d)

        kv_width = config.num_key_value_heads * head_dim
        widths = {"q": config.num_attention_heads * head_dim, "k": kv_width, "v": kv_width}
        self.qkv = [add(f"self_attn.{p}_proj.weight", width, d) for p, width in widths.items()]
        self.out = add("self_attn.o_proj.weight", d, widths["q"])
        self.qkv_bias, self.out_bias, self.qk_norms = [], [], []
        if family.qkv_bias or config.attention_bias:
            self.qkv_bias = [add(f"self_attn.{p}_proj.bias", width) for p, width in widths.items()]
        if config.attention_bias and not family.qkv_bias:
            self.out_bias = [add("self_attn.o_proj.bias", d)]
        if family.qk_norm:
            self.qk_norms = [add(f"self_attn.{p}_norm.weight", head_dim) for p in "qk"]

        self.router = None
        experts, width = config.num_experts, config.moe_intermediate_size
        if family.experts == "stacked":
            self.router = add("block_sparse_moe.router.layer.weight", experts, d)
            self.gate_up = [add("block_sparse_moe.input_linear.weight", experts, 2 * width, d)]
            self.down = [add("block_sparse_moe.output_linear.weight", experts, d, width)]
            return
        if config.has_experts(index):
            self.router = add("mlp.gate.weight", experts, d)
            mlps = [f"mlp.experts.{expert}" for expert in range(experts)]
        else:
            mlps, width = ["mlp"], config.intermediate_size
        self.gate_up = [add(f"{m}.{p}_proj.weight", width, d) for m in mlps for p in ("gate", "up")]
        self.down = [add(f"{m}.down_proj.weight", d, width) for m in mlps]
