"""A tiny model of any type, with random weights. What bounds a length is made short too."""

import dataclasses

import torch
import transformers

VOCAB_SIZE = 128
MAX_PARAMETERS = 20e6
LAYERS = 4
SIZES = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input unpadded_vocab_size max_position_embeddings"
    " n_positions max_seq_len",
    64: "hidden_size n_embd d_model embedding_size word_embed_proj_dim emb_dim",
    96: "intermediate_size ffn_dim n_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff"
    " intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    # Prompts are longer than these, and the one of the check at start-up is shorter.
    48: "sliding_window attention_chunk_size window_size floor_scale index_topk keep_window_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"
    " expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank",
    16: "head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim hidden_size_per_layer_input"
    " global_head_dim",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"
    " num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"
    " encoder_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk n_group",
    1: "topk_group first_k_dense_replace",
}
SIZE_OF = {key: size for size, keys in SIZES.items() for key in keys.split()}
# Null means something of its own for these.
OPTIONAL = {"sliding_window", "attention_chunk_size", "q_lora_rank", "window_size"}


def tiny_config(model_type, **overrides):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_shrunk(kind) | overrides)


def _shrunk(kind):
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    values = {
        key: SIZE_OF[key]
        for key, default in defaults.items()
        if key in SIZE_OF and not (default is None and key in OPTIONAL)
    }
    if "kv_lora_rank" in values:  # Latent attention has a key for each head.
        values["num_key_value_heads"] = values["num_attention_heads"]
    for key, default in defaults.items():
        if key.endswith("_token_id") and isinstance(default, int | list):
            values[key] = 1
    if "n_shared_experts" in defaults:
        values["n_shared_experts"] = 1
    if "is_decoder" in defaults:
        values["is_decoder"] = True
    for key in kind.sub_configs:
        if (sub := getattr(kind(), key, None)) is not None:
            values[key] = type(sub)(**_shrunk(type(sub)))
    return values


def save_tiny(config, folder):
    """No norm is 1 and no bias 0, and matrices are large enough for the context to matter."""
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.device("meta"):
        size = kind(config).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = kind(config).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.ndim >= 2:
                tensor.normal_(std=tensor.shape[-1] ** -0.5)
            elif tensor.is_floating_point() and "inv_freq" not in name:
                tensor.add_(torch.randn_like(tensor) * tensor.where(tensor != 0, 1) / 8)
        model(input_ids=torch.tensor([[2, 3, 4]]), use_cache=False)
    model.save_pretrained(folder)
    return folder
