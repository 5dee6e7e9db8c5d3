"""Tiny models of transformers, and their scores beside ours."""

import json

import torch
import transformers

from deepinfer_core import LLM, SamplingParams

PROMPT = [(7 * i + 3) % 50 for i in range(24)]
TOLERANCE = 1e-4

SHAPE = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
}
FAMILIES = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "granite": {"embedding_multiplier": 2.0, "logits_scaling": 1.5},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "mixtral": {"num_local_experts": 3},
    "granitemoe": {"num_local_experts": 3},
}


def tiny(family="llama", seed=0, **config):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SHAPE | FAMILIES[family] | config)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.config.architectures = [type(model).__name__]
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.2)
    return model


def reload(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def their_scores(model):
    with torch.no_grad():
        return model.eval()(torch.tensor([PROMPT[:-1]])).logits[0].log_softmax(dim=-1)


def start(model, **settings):
    defaults = {"accelerator": "cpu", "dtype": "float32", "plugins": {"enabled": ["nvidia"]}}
    return LLM(model, **defaults | settings, kv_cache_tokens=1024, max_num_seqs=1)


def our_scores(model, **settings):
    """The log-probability of every token, at every position."""
    with start(model, **settings) as llm:
        size = llm.engine.architecture.vocab_size
        [result] = llm.generate(PROMPT, SamplingParams(max_tokens=1, prompt_logprobs=size))
    return torch.tensor([[at[token] for token in range(size)] for at in result.prompt_logprobs[1:]])


def assert_same_scores(folder, model, **settings):
    ours = our_scores(folder, **settings)
    torch.testing.assert_close(ours, their_scores(model), atol=TOLERANCE, rtol=0)


def edit_json(path, *drop, **values):
    old = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: old[key] for key in old if key not in drop} | values))
