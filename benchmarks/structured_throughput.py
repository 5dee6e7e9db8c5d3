"""Compare the throughput of requests with and without a JSON schema, in one engine.

    python benchmarks/structured_throughput.py FOLDER

FOLDER needs only a config.json: the weights are random, and the tokenizer is made up to fit.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import Result, Vocabulary
from deepinfer_structured.engine import StructuredEngine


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


def write_model(source: Path, folder: Path) -> list[bytes]:
    """Write a config and a byte-level tokenizer whose last token is the end. Return its bytes."""
    config = json.loads((source / "config.json").read_text())
    spellings = make_spellings(config["vocab_size"] - 1)
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": len(spellings)}))

    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = sorted(set(range(256)).difference(visible))
    letters = {byte: 256 + index for index, byte in enumerate(hidden)}
    tokens = [spelling.decode("latin-1").translate(letters) for spelling in spellings]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return [*spellings, b""]


def mask_milliseconds(spellings: list[bytes], results: list[Result]) -> float:
    """Replay the outputs without a model, and return the host's mean time for one step's masks."""
    ends = frozenset([len(spellings) - 1])
    vocabulary = Vocabulary(len(spellings), lambda: spellings, ends)
    engine = StructuredEngine(
        "deepinfer_structured.backends.xgrammar", vocabulary, compile_timeout=60, max_whitespace=8
    )
    constraint = engine.compile(SamplingParams(json_schema=Orders)).result()
    engine.close()
    matchers = [constraint.matcher(ends) for _ in results]
    masks = np.empty((len(results), -(-len(spellings) // 32)), np.int32)
    steps = list(zip(*(result.outputs[0].token_ids for result in results), strict=True))
    started = time.thread_time()
    for token_ids in steps:
        for matcher, mask, token_id in zip(matchers, masks, token_ids, strict=True):
            matcher.fill_mask(mask)
            assert matcher.advance(token_id)
    return (time.thread_time() - started) / len(steps) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--masks", action="store_true", help="also time the masks by themselves")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        spellings = write_model(args.folder, Path(folder))
        rng = random.Random(1)
        prompts = [rng.choices(range(256), k=args.prompt_tokens) for _ in range(args.requests)]
        length = args.prompt_tokens + args.output_tokens
        with LLM(
            folder,
            load_format="dummy",
            max_num_seqs=args.requests,
            max_model_len=length,
            kv_cache_tokens=2 * args.requests * length,
            enable_prefix_caching=False,
        ) as llm:

            def run(tokens: int, **options: object) -> tuple[float, list[Result]]:
                common = {"max_tokens": tokens, **options}
                params = [SamplingParams(seed=seed, **common) for seed in range(args.requests)]
                started = time.perf_counter()
                results = llm.generate(prompts, params)
                seconds = time.perf_counter() - started
                for result in results:
                    assert result.error is None, result.error
                    assert len(result.outputs[0].token_ids) == tokens
                return args.requests * tokens / seconds, results

            variants = {"plain": {"ignore_eos": True}, "schema": {"json_schema": Orders}}
            for options in variants.values():
                run(8, **options)  # Compiles the schema and the kernels, and captures the graphs.
            rates: dict[str, list[float]] = {name: [] for name in variants}
            for _, name in itertools.product(range(args.rounds), variants):
                rate, results = run(args.output_tokens, **variants[name])
                rates[name].append(rate)

    for name, measured in rates.items():
        print(f"{name}: {', '.join(f'{rate:,.0f}' for rate in measured)} tokens/s")
    ratio = statistics.median(rates["schema"]) / statistics.median(rates["plain"])
    print(f"with a schema: {ratio:.1%} of unconstrained throughput (target: 90%)", flush=True)
    if args.masks:
        print(f"masks for one step: {mask_milliseconds(spellings, results):.2f} ms on the host")


if __name__ == "__main__":
    main()
