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
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal
from unittest import mock

from pydantic import BaseModel, Field
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.engine.constraints import Constraints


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


def write_model(source: Path, folder: Path) -> None:
    """Write a config and a byte-level tokenizer whose last token is the end."""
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


def timed(method: Callable[..., Any], spans: list[float]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        started = time.perf_counter()
        result = method(*arguments)
        spans.append(time.perf_counter() - started)
        return result

    return call


def run(llm: LLM, prompts: list[list[int]], tokens: int, constrained: int) -> tuple[float, float]:
    """Return the seconds of a batch, and those that the host spent on its constraints."""
    kinds = [{"json_schema": Orders}] * constrained + [{"ignore_eos": True}] * len(prompts)
    params = [SamplingParams(seed=i, max_tokens=tokens, **kinds[i]) for i in range(len(prompts))]
    spans: list[float] = []
    methods = {name: timed(getattr(Constraints, name), spans) for name in ("masks", "advance")}
    with mock.patch.multiple(Constraints, **methods):
        started = time.perf_counter()
        results = llm.generate(prompts, params)
        seconds = time.perf_counter() - started
    for result in results:
        assert result.error is None, result.error
        assert len(result.outputs[0].token_ids) == tokens
    return seconds, sum(spans)


def compare(llm: LLM, prompts: list[list[int]], tokens: int, rounds: int) -> None:
    # The schema compiles while the kernels do. Then graphs are captured, without masks and with.
    for constrained in (1, 0, len(prompts)):
        run(llm, prompts, 8, constrained)
    ratios = []
    for _ in range(rounds):
        times = []
        for name, constrained in {"plain": 0, "schema": len(prompts)}.items():
            seconds, on_host = run(llm, prompts, tokens, constrained)
            times.append(seconds)
            print(
                f"{name:>6}: {len(prompts) * tokens / seconds:,.0f} tokens/s; a step takes "
                f"{1e3 * seconds / tokens:.2f} ms, and its masks {1e3 * on_host / tokens:.2f} ms "
                "of the host's time",
                flush=True,
            )
        ratios.append(times[0] / times[1])
    print(f"with a schema: {statistics.median(ratios):.1%} of plain (target: 90%)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        write_model(args.folder, Path(folder))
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
            print(llm.engine.platform.description, flush=True)
            compare(llm, prompts, args.output_tokens, args.rounds)


if __name__ == "__main__":
    main()
