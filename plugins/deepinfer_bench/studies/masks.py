"""Compare the throughput of requests with and without a JSON schema, in one engine.

The model's folder needs only a config.json: the weights are random, and the tokenizer is made up.
"""

from __future__ import annotations

import itertools
import json
import random
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from deepinfer_bench import common
from deepinfer_core import LLM
from deepinfer_core.api import RequestError, SamplingParams, Settings, SettingsError, Vocabulary
from deepinfer_structured.plugin import deepinfer_constraint_engine

PROMPT_TOKENS = 32


class Line(BaseModel):
    sku: str = Field(pattern=r"^[A-Z]{3}-[0-9]{4}$")
    description: str = Field(max_length=80)
    quantity: int = Field(ge=1, le=999)
    price: float = Field(gt=0, le=10_000)


class Order(BaseModel):
    customer: str
    status: Literal["new", "paid", "shipped", "cancelled"]
    gift: bool
    note: str | None
    lines: list[Line] = Field(min_length=1, max_length=5)


class Orders(BaseModel):
    orders: list[Order] = Field(min_length=32)  # So that no output ends before the others.


def make_spellings(count: int) -> list[bytes]:
    """Make up tokens in about the mix of a real vocabulary: words, other scripts, punctuation."""
    rng = random.Random(0)
    found = dict.fromkeys(bytes([byte]) for byte in range(256))
    numbers = (f"{n:0{width}}" for width in (2, 3) for n in range(10**width))
    indents = (start + " " * n for start in ("", "\n") for n in range(1, 33))
    usual = ['{"', '":', '",', '":"', '","', '"}', '"},', ' "', "true", "false", "null"]
    found |= dict.fromkeys(text.encode() for text in itertools.chain(usual, numbers, indents))
    syllables = [c + v for c in ["", *"bcdfghklmnprstvw", "st", "th", "ch"] for v in "aeiou"]
    while len(found) < count:
        if (kind := rng.random()) < 0.76:
            word = "".join(rng.choices(syllables, k=rng.randint(1, 4))) + rng.choice(["", *"nrst"])
            text = rng.choice([" ", " ", " ", "", "", ".", "_"]) + rng.choice(
                [word, word, word.title()]
            )
        elif kind < 0.95:
            first, size = rng.choice([(0x430, 32), (0x627, 36), (0x4E00, 3000), (0xAC00, 2000)])
            letters = (chr(first + rng.randrange(size)) for _ in range(rng.randint(1, 4)))
            text = rng.choice(["", " "]) + "".join(letters)
        else:
            marks = rng.choices('""\'(){}[]<>.,:;=+-*/\\_$#', k=rng.randint(2, 4))
            text = rng.choice(["", " "]) + "".join(marks) + rng.choice(["", "", "\n"])
        found[text.encode()] = None
    return list(found)[:count]


def write_tokenizer(folder: Path, spellings: list[bytes]) -> None:
    """Write a byte-level tokenizer, with an end token after these."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = sorted(set(range(256)).difference(visible))
    letters = {byte: 256 + index for index, byte in enumerate(hidden)}
    tokens = [spelling.decode("latin-1").translate(letters) for spelling in spellings]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))


def mask_milliseconds(
    settings: Settings, spellings: list[bytes], requests: int, tokens: int
) -> list[float]:
    """Return the host's CPU time for the masks of each step, on random walks under the schema."""
    size, ends = len(spellings) + 1, frozenset([len(spellings)])
    [offer] = deepinfer_constraint_engine(
        settings, Vocabulary(size, lambda: [*spellings, b""], ends)
    )
    rng, steps = random.Random(0), []
    with closing(offer.build()) as engine:
        constraint = engine.compile(SamplingParams(json_schema=Orders.model_json_schema())).result()
        matchers = [constraint.matcher(ends) for _ in range(requests)]
        mask = np.zeros(-(-size // 32), np.int32)
        for _ in range(tokens):
            seconds = 0.0
            for matcher in matchers:
                started = time.thread_time()
                matcher.fill_mask(mask)
                seconds += time.thread_time() - started
                allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
                token = int(allowed[rng.randrange(len(allowed))])
                started = time.thread_time()
                matcher.advance(token)
                seconds += time.thread_time() - started
            steps.append(1e3 * seconds)
    return steps


def tokens_per_second(llm: LLM, prompts: list[list[int]], tokens: int, constrained: int) -> float:
    kinds: list[dict[str, Any]] = [{"json_schema": Orders}] * constrained
    kinds += [{"ignore_eos": True}] * len(prompts)
    params = [SamplingParams(seed=i, max_tokens=tokens, **kinds[i]) for i in range(len(prompts))]
    started = time.perf_counter()
    results = llm.generate(prompts, params)
    seconds = time.perf_counter() - started
    for result in results:
        if result.error:
            raise RequestError(result.error)
    return sum(len(result.outputs[0].token_ids) for result in results) / seconds


def compare(llm: LLM, prompts: list[list[int]], tokens: int, repeats: int) -> None:
    # The schema compiles while the kernels do. Then graphs are captured, without masks and with.
    for constrained in (1, 0, len(prompts)):
        tokens_per_second(llm, prompts, min(8, tokens), constrained)
    runs = [
        [tokens_per_second(llm, prompts, tokens, constrained) for constrained in (0, len(prompts))]
        for _ in range(repeats)
    ]
    plain, schema = np.median(runs, axis=0)
    print(f"plain {plain:,.0f}, with a schema {schema:,.0f} tokens/s: {schema / plain:.1%}")


def run(settings: Settings, requests: int, tokens: int, repeats: int) -> None:
    try:
        config = json.loads(Path(settings.model, "config.json").read_text())
    except OSError as error:
        raise SettingsError(f"--model must be a folder with a config.json: {error}") from None
    spellings = make_spellings(config["vocab_size"] - 1)
    steps = mask_milliseconds(settings, spellings, requests, tokens)
    print(f"a step's masks: {statistics.mean(steps):.2f} ms, and at most {max(steps):.2f} ms")

    rng, length = random.Random(1), PROMPT_TOKENS + tokens
    prompts = [rng.choices(range(256), k=PROMPT_TOKENS) for _ in range(requests)]
    limits = {"max_model_len": length, "kv_cache_tokens": 2 * requests * length}
    with tempfile.TemporaryDirectory() as folder:
        config["eos_token_id"] = len(spellings)
        Path(folder, "config.json").write_text(json.dumps(config))
        write_tokenizer(Path(folder), spellings)
        settings = settings.model_copy(update={"model": folder, "load_format": "dummy"})
        with common.start(settings, max_num_seqs=requests, **limits) as llm:
            print(llm.engine.platform.description, flush=True)
            compare(llm, prompts, tokens, repeats)
