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

from deepinfer_core.api import Batch, BuildContext, EngramSpec, StartupError
from deepinfer_core.layers import Linear, Module, Parameter
from deepinfer_v41.config import TILE, TextConfig
from deepinfer_v41.formats import FP8
from deepinfer_v41.step import Step

Primes = tuple[tuple[int, ...], ...]


class TokenMap(Module):
    """The numbers by which all the Engram layers know the tokens."""

    def __init__(self, text: TextConfig) -> None:
        self.text = text

    def bind(self, context: BuildContext) -> None:
        text = self.text
        if context.settings.load_format == "dummy":
            numbers = [i % text.engram_compressed_vocab_size for i in range(text.vocab_size)]
        else:
            numbers = read_token_map(context.folder, text)
        self.numbers = torch.tensor(numbers, device=context.platform.device)
        self.pad = numbers[text.engram_pad_token_id]

    def rebind(self, context: BuildContext) -> bool:
        return True


class Engram(Module):
    features = frozenset({"engram"})

    def __init__(self, text: TextConfig, layer: int, moduli: Primes, token_map: TokenMap) -> None:
        name, n, d = f"layers.{layer}.engram", text.hc_mult, text.hidden_size
        height = text.engram_num_embeddings[text.engram_layer_ids.index(layer)]
        width, table = text.engram_head_dim, f"{name}.embed"
        self.text, self.layer, self.moduli, self.token_map = text, layer, moduli, token_map
        self.codes = Parameter(f"{table}.weight", height, width, stored="F8_E4M3", on_host=True)
        self.scales = Parameter(
            f"{table}.scale", height, width // TILE, stored="F8_E8M0", on_host=True
        )
        self.gains = Parameter(
            [f"{name}.q_weight", f"{name}.k_weight"], n, d, stored="BF16", dtype=torch.float32
        )
        # A key for each stream, and one value.
        self.project = Linear(text.engram_columns * width, {f"{name}.wkv": (n + 1) * d}, format=FP8)

    def bind(self, context: BuildContext) -> None:
        used, (query_gain, key_gain) = sum(map(sum, self.moduli)), self.gains.data.chunk(2)
        spec = EngramSpec(
            token_map=self.token_map.numbers,
            pad=self.token_map.pad,
            multipliers=multipliers(self.text, self.layer),
            primes=self.moduli,
            table=self.codes.data[:used],
            scales=self.scales.data[:used],
            gain=query_gain * key_gain,
            eps=self.text.rms_norm_eps,
            dtype=context.dtype,
        )
        self.table = context.backends.layer_ops.engram(spec)

    def fetch(self, batch: Batch) -> Callable[[], Tensor]:
        """Start to read the rows, which depend on the tokens alone."""
        return self.table.fetch(self.table.hash(batch))

    def __call__(self, streams: Tensor, step: Step) -> Tensor:
        rows = step.engram_rows.pop(self.layer)()
        keys_value = self.project(rows if step.kept is None else rows[step.kept])
        return self.table.gate(
            streams, keys_value.unflatten(1, (-1, streams.shape[2])), step.is_media
        )


def engrams(text: TextConfig) -> dict[int, Engram]:
    """Return each by the layer that it comes before."""
    token_map = TokenMap(text)
    return {layer: Engram(text, layer, own, token_map) for layer, own in primes(text).items()}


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
    tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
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
