"""The prompts of a throughput run, and how many tokens each one generates."""

from __future__ import annotations

import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path

from deepinfer_core.api import Engine, SettingsError

SEED = 0


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    output_tokens: int


def random_prompt(rng: random.Random, vocab_size: int, length: int) -> list[int]:
    return rng.choices(range(vocab_size), k=length)


def read_texts(path: Path, field: str, *, fewest: int, most: int) -> list[str]:
    """Return a field of the first rows of a JSON Lines file."""
    texts = []
    try:
        with path.open(encoding="utf-8-sig") as file:
            rows = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            for number, line in itertools.islice(rows, most):
                texts.append(_text(line, field, f"{path}, line {number}"))
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"cannot read {path}: {error}") from None
    if len(texts) < fewest:
        raise SettingsError(f"{path} has {len(texts)} prompts, too few for a batch of {fewest}")
    return texts


def _text(line: str, field: str, where: str) -> str:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{where}: not valid JSON: {error}") from None
    text = row.get(field) if isinstance(row, dict) else None
    if not isinstance(text, str):
        raise SettingsError(f"{where}: no text under {field!r}; name the right key with --field")
    return text


def encode(engine: Engine, text: str, *, raw: bool) -> list[int]:
    if raw or not engine.has_chat_format:
        return list(engine.encode(text).token_ids)
    return list(engine.encode_chat([{"role": "user", "content": text}]).token_ids)


def output_lengths(shortest: int, longest: int, count: int) -> list[int]:
    """Spread lengths evenly over a range, in a fixed shuffle. A single one is the middle."""
    step = (longest - shortest + 1) / count
    lengths = [shortest + int((index + 0.5) * step) for index in range(count)]
    random.Random(SEED).shuffle(lengths)
    return lengths
