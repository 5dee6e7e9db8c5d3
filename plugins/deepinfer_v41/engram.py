"""Engram: rows of a huge table, found by hashing the last few tokens, join the streams."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, normalizers
from torch import Tensor

from deepinfer_core.api import Batch, EngramSpec, StartupError
from deepinfer_core.loader.files import read_text
from deepinfer_v41.config import TextConfig
from deepinfer_v41.loader import Loader
from deepinfer_v41.step import Step

Primes = tuple[tuple[int, ...], ...]


class EngramLayer:
    def __init__(self, load: Loader, layer: int, token_map: list[int]) -> None:
        text, context = load.config.text, load.context
        moduli = primes(text)[layer]
        height = sum(map(sum, moduli))
        query_gain, key_gain = (load.tensor(f"{k}_weight", dtype=torch.float32) for k in "qk")
        self.project = load.quantized("wkv")
        self.table = context.backends.layer_ops.engram(
            EngramSpec(
                token_map=torch.tensor(token_map, device=context.platform.device),
                pad=token_map[text.engram_pad_token_id],
                multipliers=multipliers(text, layer),
                primes=moduli,
                table=context.weights.map(f"{load.prefix}embed.weight")[:height],
                scales=context.weights.map(f"{load.prefix}embed.scale")[:height],
                gain=query_gain * key_gain,
                eps=text.rms_norm_eps,
                dtype=context.dtype,
            )
        )

    def fetch(self, batch: Batch) -> Callable[[], Tensor]:
        return self.table.fetch(self.table.hash(batch))

    def __call__(self, streams: Tensor, rows: Tensor, step: Step) -> Tensor:
        """`rows` are what `fetch` gave for the step's whole batch."""
        keys_value = self.project(rows if step.kept is None else rows[step.kept])
        return self.table.gate(
            streams, keys_value.unflatten(1, (-1, streams.shape[2])), step.is_media
        )


def multipliers(text: TextConfig, layer: int) -> tuple[int, ...]:
    """Return odd numbers whose products with any mapped token fit int64."""
    bound = (2**63 - 1) // text.engram_compressed_vocab_size // 2
    drawn = np.random.default_rng(10007 * layer).integers(0, bound, text.engram_max_ngram_size)
    return tuple(2 * int(value) + 1 for value in drawn)


def primes(text: TextConfig) -> dict[int, Primes]:
    """Return each layer's moduli: consecutive primes, of which no two columns share one."""
    unused = _primes_from(text.engram_vocab_size)
    found = {}
    for layer, height in zip(text.engram_layer_ids, text.engram_num_embeddings, strict=True):
        sizes = range(2, text.engram_max_ngram_size + 1)
        found[layer] = tuple(tuple(islice(unused, text.engram_n_heads)) for _ in sizes)
        if (needed := sum(map(sum, found[layer]))) > height:
            raise StartupError(
                f"config.json: engram_num_embeddings gives layer {layer} {height:,} rows, and"
                f" engram_vocab_size needs {needed:,}"
            )
    return found


def _primes_from(start: int) -> Iterator[int]:
    for number in count(max(start, 2)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number


def read_token_map(folder: Path, text: TextConfig) -> list[int]:
    """Number the tokens so that those which differ only in case, accents or spaces are one."""
    path = folder / "tokenizer.json"
    if not path.exists():
        raise StartupError(f"{folder} has no tokenizer.json, on which Engram's hashes depend")
    tokenizer = Tokenizer.from_str(read_text(path))
    fold = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
        ]
    )
    strip = normalizers.Strip()

    def key(token_id: int) -> str:
        decoded: str = tokenizer.decode([token_id], skip_special_tokens=False)
        if "\ufffd" in decoded:  # Part of a character.
            return str(tokenizer.id_to_token(token_id))
        folded: str = fold.normalize_str(decoded)
        return folded if folded == " " else strip.normalize_str(folded) or decoded

    numbers: dict[str, int] = {}
    mapped = [numbers.setdefault(key(i), len(numbers)) for i in range(tokenizer.get_vocab_size())]
    if len(numbers) != text.engram_compressed_vocab_size:
        raise StartupError(
            f"{path} folds into {len(numbers):,} tokens, and engram_compressed_vocab_size says"
            f" {text.engram_compressed_vocab_size:,}: it is not this checkpoint's tokenizer"
        )
    # The embedding may have more rows than the tokenizer has tokens.
    return mapped + [mapped[text.engram_pad_token_id]] * (text.vocab_size - len(mapped))
