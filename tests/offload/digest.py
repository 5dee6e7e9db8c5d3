"""Prints a digest of a model's answers with dummy weights, and how many experts it fetched.

    python -m tests.offload.digest FOLDER [SETTINGS_AS_JSON]

The digest must not depend on `resident_experts_gb`.
"""

import hashlib
import json
import sys

from deepinfer_core import LLM
from tests.parallel.support import outputs, params, tokens

SETTINGS = {"load_format": "dummy", "batch_invariant": True, "max_model_len": 1024}
SETTINGS |= {"max_num_seqs": 512, "max_num_batched_tokens": 8192, "kv_cache_tokens": 40_960}


def main(folder, settings="{}"):
    """The steps sweep with prompts, sweep without, and then fetch their picks in graphs."""
    prompts = [tokens(900 if seed < 2 else 12, seed) for seed in range(300)]
    lengths = [params(12 if seed < 2 else 3) for seed in range(300)]
    with LLM(folder, **SETTINGS | json.loads(settings)) as llm:
        before = llm.stats()
        found = outputs(llm.generate(prompts, lengths, use_tqdm=False))
        digest = hashlib.sha256(repr(found).encode()).hexdigest()[:16]
        counters = "generated_tokens", "streamed_experts", "graph_replays"
        print(digest, {key: llm.stats()[key] - before[key] for key in counters}, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
