from deepinfer_core import LLM
from tests.parallel.support import outputs, params, tokens

SMALL = {"batch_invariant": True, "max_num_seqs": 4, "max_model_len": 256, "kv_cache_tokens": 1024}
SMALL |= {"max_num_batched_tokens": 64}
FORMS = {"files": "cpu", "host": "linked"}
# The tiny mixture has 6 experts of this size in each layer, in float32.
EXPERT_GB = 3 * 64 * 48 * 4 / 1e9


def start(folder, accelerator, plugins=None, **settings):
    enabled = [*(plugins or ()), *{accelerator} - {"cpu"}]
    tables = {"enabled": enabled, **(plugins or {})}
    return LLM(folder, accelerator=accelerator, plugins=tables, **SMALL | settings)


def answers(llm):
    """Steps that are large, small and mixed, and a prefix hit."""
    results = llm.generate([tokens(90), tokens(3, 1)], params(5, prompt_logprobs=None))
    results += llm.generate(tokens(90) + tokens(4, 2), params(2))
    return outputs(results)
