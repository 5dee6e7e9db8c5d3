"""Runs each of transformers' causal language models, tiny and random, beside transformers itself.

`python -m tests.transformers_models.sweep` takes them all, and rewrites the lists in the docs.
With model types as arguments, it only prints the outcomes of those.
"""

import json
import logging
import sys
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import Settings, StartupError
from deepinfer_transformers.architecture import TransformersArchitecture
from tests.transformers_models.tiny import VOCAB_SIZE, save_tiny, tiny_config

PAGE = Path(__file__).parents[2] / "docs" / "transformers.md"
HEADING = "## Architectures\n"
TOLERANCE = 2e-3
AT_LEAST = 50
SETTINGS = {
    "accelerator": "cpu",
    "dtype": "float32",
    "kv_cache_tokens": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 40,
    "plugins": {"transformers": {"always": True}},
}


class Outcome(NamedTuple):
    kind: str
    """right, limited (right within the length that start-up allows), refused, wrong or untested."""
    detail: str = ""


def largest_error(llm, oracle):
    """Over chunked prefill, a prefix hit and decoding, in a batch, up to the whole context."""
    length = min(llm.engine.settings.max_model_len, 96) - 4
    first, other = torch.randint(VOCAB_SIZE, [2, length], generator=torch.manual_seed(1)).tolist()
    params = SamplingParams(max_tokens=4, seed=0, ignore_eos=True, logprobs=-1)
    scoring = params.model_copy(update={"prompt_logprobs": -1})
    prompts = [first, other[:7], first[:20] + other[20:]]
    results = llm.generate(prompts, [scoring, scoring, params])
    assert results[2].num_cached_tokens == 16

    errors = []
    for result in results:
        [output] = result.outputs
        rows = [*(result.prompt_logprobs or ())[1:], *output.top_logprobs]
        got = torch.tensor([[row[token] for token in range(VOCAB_SIZE)] for row in rows])
        tokens = torch.tensor([result.prompt_token_ids + output.token_ids[:-1]])
        with torch.inference_mode():
            logits = oracle(input_ids=tokens, use_cache=False).logits[0, -len(rows) :]
        errors.append((got - logits.float().log_softmax(-1)).abs().max())
    return float(torch.stack(errors).max())


def load_oracle(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def start(folder, **settings):
    """Return an engine, and the feature that limits its length, if one does."""
    try:
        return LLM(folder, **SETTINGS | settings), ""
    except StartupError as error:
        before, asks, length = str(error).partition("; set max_model_len to ")
        if not asks:
            raise
        llm = LLM(folder, **SETTINGS | settings, max_model_len=int(length.split()[0]))
        return llm, before.partition("it has ")[2].partition(",")[0]


def refusal(error):
    return Outcome("refused", str(error).rpartition("through transformers: it ")[2])


def try_config(model_type):
    """Where no tiny model can be made, the default config may still be refused."""
    with suppress(Exception):
        config = json.loads(transformers.CONFIG_MAPPING[model_type]().to_json_string())
        try:
            TransformersArchitecture(
                MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type], config, Settings(max_model_len=2)
            )
        except StartupError as error:
            # Some default configs are incomplete, which says nothing of a real one.
            return None if "it fails with" in str(error) else refusal(error)
    return None


def try_model(model_type, folder, **config):
    try:
        save_tiny(tiny_config(model_type, **config), folder)
    except Exception as error:
        return try_config(model_type) or Outcome("untested", f"{type(error).__name__}: {error}")
    try:
        llm, limit = start(folder)
    except StartupError as error:
        return refusal(error)
    with llm:
        error = largest_error(llm, load_oracle(folder))
    if not error <= TOLERANCE:
        return Outcome("wrong", f"{error:.2g}")
    return Outcome("limited", limit) if limit else Outcome("right")


def listing(outcomes):
    """Return the last section of the page."""
    groups = defaultdict(list)
    for model_type, (kind, detail) in sorted(outcomes.items()):
        groups[kind, detail if kind == "limited" else ""].append(model_type)

    def rows(kind, label):
        found = sorted((cause, types) for (each, cause), types in groups.items() if each == kind)
        return [
            f"| {label} {cause}".rstrip() + f" | {', '.join(types)} |" for cause, types in found
        ]

    count = defaultdict(int)
    for outcome in outcomes.values():
        count[outcome.kind] += 1
    lines = [
        HEADING,
        f"Of the {len(outcomes)} model types in transformers {transformers.__version__},"
        f" {count['right'] + count['limited']} run and are right, {count['refused']} are refused,"
        f" {count['wrong']} are wrong, and {count['untested']} could not be built tiny.\n",
        "| Outcome | `model_type` |\n|---|---|",
        *rows("right", "Right"),
        *rows("limited", "Right, with a `max_model_len` within"),
        *rows("wrong", "Wrong"),
        *rows("untested", "Not tested"),
    ]
    return "\n".join(lines) + "\n"


def main(chosen):
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    outcomes = {}
    for model_type in chosen or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with TemporaryDirectory() as folder:
            outcomes[model_type] = kind, detail = try_model(model_type, Path(folder))
        print(model_type, kind, " ".join(detail.split())[:200], flush=True)
    if not chosen:
        PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + listing(outcomes))
    kinds = [outcome.kind for outcome in outcomes.values()]
    return "wrong" in kinds or (not chosen and kinds.count("right") < AT_LEAST)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
