"""Compare the throughput of requests with and without a JSON schema, in one engine.

    python benchmarks/structured_throughput.py FOLDER

FOLDER needs only a config.json: the weights are random, and the tokenizer is made up to fit.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import numpy as np
from pydantic import BaseModel, Field
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.engine.constraints import Constraints
from deepinfer_core.engine.engine import LocalEngine
from deepinfer_core.engine.model_runner import Sampled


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


@contextmanager
def timed(owner: type, *names: str) -> Iterator[list[float]]:
    """Collect the seconds of each call to some methods."""
    spans: list[float] = []

    def clocked(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = method(*arguments)
            spans.append(time.perf_counter() - started)
            return result

        return call

    with mock.patch.multiple(owner, **{name: clocked(getattr(owner, name)) for name in names}):
        yield spans


def run(llm: LLM, prompts: list[list[int]], tokens: int, constrained: int) -> list[float]:
    """Return a batch's seconds: in all, of the host's work, and of that work on constraints."""
    kinds = [{"json_schema": Orders}] * constrained + [{"ignore_eos": True}] * len(prompts)
    params = [SamplingParams(seed=i, max_tokens=tokens, **kinds[i]) for i in range(len(prompts))]
    with (
        timed(LocalEngine, "_step") as steps,
        timed(Sampled, "wait") as waits,
        timed(Constraints, "masks", "advance") as masks,
    ):
        started = time.perf_counter()
        results = llm.generate(prompts, params)
        seconds = time.perf_counter() - started
    for result in results:
        assert result.error is None, result.error
        assert len(result.outputs[0].token_ids) == tokens
    return [seconds, sum(steps) - sum(waits), sum(masks)]


def compare(llm: LLM, prompts: list[list[int]], tokens: int, rounds: int) -> None:
    def report(name: str, seconds: Iterable[float]) -> float:
        step, host, masks = (1e3 * part / tokens for part in seconds)
        print(
            f"{name:>14}: {1e3 * len(prompts) / step:,.0f} tokens/s; a step takes {step:.2f} ms, "
            f"in which the host works for {host:.2f} ms, {masks:.2f} ms of it on masks",
            flush=True,
        )
        return step

    # The schema compiles while the kernels do. Then graphs are captured, without masks and with.
    for constrained in (1, 0, len(prompts)):
        run(llm, prompts, 8, constrained)
    runs = defaultdict(list)
    for _ in range(rounds):
        for name, constrained in {"plain": 0, "schema": len(prompts)}.items():
            runs[name].append(run(llm, prompts, tokens, constrained))
            report(name, runs[name][-1])
    plain, schema = (report(f"median, {name}", np.median(runs[name], axis=0)) for name in runs)
    print(f"with a schema: {plain / schema:.1%} of plain (target: 90%)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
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
