"""A `tiktoken.model`, turned into a byte-level BPE that gives the same ids."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from deepinfer_core.api import StartupError, TiktokenRules
from deepinfer_core.loader.files import read_bytes

# Finding a token's merge takes the square of its length.
MAX_TOKEN_BYTES = 1024


def read_tiktoken(
    path: Path, rules: TiktokenRules, letters: Mapping[int, str]
) -> tokenizers.Tokenizer:
    """`letters` has the character that spells each byte."""
    ranks = {token.decode("latin-1").translate(letters): i for token, i in _ranks(path).items()}
    merges = [
        pair
        for token in sorted(ranks, key=ranks.__getitem__)
        if (pair := _last_merge(token, ranks))
    ]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ranks, merges, ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(rules.words), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def with_reserved_tokens(config: Mapping[str, Any], ids: range) -> dict[str, Any]:
    """Name the ids that the config passes over, so that those after them keep their numbers."""
    if not isinstance(listed := config.get("added_tokens_decoder") or {}, dict):
        raise StartupError("tokenizer_config.json: added_tokens_decoder must be an object")
    last = max((i for i in ids if str(i) in listed), default=-1)
    reserved = {
        str(i): {"content": f"<|reserved_token_{i}|>", "special": True} for i in ids if i < last
    }
    return {**config, "added_tokens_decoder": reserved | listed}


def _ranks(path: Path) -> dict[bytes, int]:
    """Each line has a token in Base64, and its id, which is also the rank of its merge."""
    ranks = {}
    for number, line in enumerate(read_bytes(path).removeprefix(b"\xef\xbb\xbf").splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise StartupError(f"{path}: line {number} is not a Base64 token and an id") from None
    bytes_are_tokens = all(bytes([byte]) in ranks for byte in range(256))
    if sorted(ranks.values()) != list(range(len(ranks))) or not bytes_are_tokens:
        raise StartupError(f"{path} must have a token for each byte, and ids from 0 with no gap")
    if max(map(len, ranks)) > MAX_TOKEN_BYTES:
        raise StartupError(f"{path} has a token of more than {MAX_TOKEN_BYTES:,} bytes")
    return ranks


def _last_merge(token: str, ranks: Mapping[str, int]) -> tuple[str, str] | None:
    """Return the two parts from which tiktoken makes a token, if it ever does.

    It always joins the neighbours that make the lowest rank. No text around a token changes the
    order in which that happens within it, so only one of its splits can occur.
    """
    parts, unknown = list(token), len(ranks)
    while len(parts) > 2:
        joined = [ranks.get(left + right, unknown) for left, right in pairwise(parts)]
        if (lowest := min(joined)) == unknown:
            return None
        index = joined.index(lowest)
        parts[index : index + 2] = [parts[index] + parts[index + 1]]
    return (parts[0], parts[1]) if len(parts) == 2 else None
