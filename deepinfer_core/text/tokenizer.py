"""A checkpoint's tokenizer: text to ids, and each id to its bytes."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import tokenizers
from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError

from deepinfer_core.api import RequestError, StartupError, TiktokenRules
from deepinfer_core.api.record import explain
from deepinfer_core.loader.files import read_json, read_text
from deepinfer_core.loader.folder import (
    ADDED_TOKENS,
    SPECIAL_TOKENS,
    TIKTOKEN,
    TOKENIZER,
    TOKENIZER_CONFIG,
)
from deepinfer_core.text.tiktoken_file import read_tiktoken, with_reserved_tokens

FindRules = Callable[[dict[str, Any]], TiktokenRules | None]

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
        self.backend = backend
        self.config = config
        """tokenizer_config.json."""
        if config.get("split_special_tokens"):
            raise StartupError("tokenizer_config.json: split_special_tokens is not supported")
        own = config.get("extra_special_tokens")
        named = {key: token for key, token in config.items() if key.endswith("_token")}
        self.named_tokens = {
            key: spelling
            for key, token in (named | (own if isinstance(own, dict) else {})).items()
            if (spelling := _content(token))
        }
        """The spellings of bos_token, eos_token and the like."""
        backend.no_truncation()
        backend.no_padding()
        self._add_listed_tokens()
        self._add_special_tokens()
        end = self.named_tokens.get("eos_token")
        self.end_token_id = self.token_id(end) if end else None
        self._spell, strips = _read_decoder(backend)
        self.strips_first_space = strips
        """Encoding puts a space before a text's first word, which decoding must take away."""
        added = backend.get_added_tokens_decoder()
        self._special = {token_id for token_id, token in added.items() if token.special}
        self.token_bytes = cache(self._token_bytes)
        """What a token adds to the text: nothing, if it is special or unused."""

    def __reduce__(self) -> tuple[type[Tokenizer], tuple[Any, ...]]:
        return Tokenizer, (self.backend, self.config)

    @classmethod
    def load(cls, folder: Path, find_rules: FindRules = lambda config: None) -> Tokenizer | None:
        """Return None if the folder has neither tokenizer.json nor tiktoken.model."""
        path = folder / TOKENIZER
        if not path.exists():
            return cls._load_tiktoken(folder, find_rules) if (folder / TIKTOKEN).exists() else None
        text = read_text(path)
        try:
            backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise StartupError(f"{path} is not a valid tokenizer: {error}") from None
        config = read_json(folder / TOKENIZER_CONFIG)
        if "added_tokens_decoder" not in config:  # Only then does transformers read these two.
            config |= read_json(folder / SPECIAL_TOKENS)
            present = set(map(str, backend.get_added_tokens_decoder()))
            config["added_tokens_decoder"] = {
                str(token_id): {"content": spelling}
                for spelling, token_id in read_json(folder / ADDED_TOKENS).items()
                if str(token_id) not in present
            }
        return cls(backend, config)

    @classmethod
    def _load_tiktoken(cls, folder: Path, find_rules: FindRules) -> Tokenizer:
        config = read_json(folder / TOKENIZER_CONFIG)
        if (rules := find_rules(config)) is None:
            raise StartupError(
                f"{folder / TIKTOKEN} does not say how text is split, and no plugin knows this"
                " tokenizer; name a folder with a tokenizer.json in the `tokenizer` setting"
            )
        letters = {byte: letter for letter, byte in _BYTE_OF.items()}
        backend = read_tiktoken(folder / TIKTOKEN, rules, letters)
        first = backend.get_vocab_size()
        return cls(backend, with_reserved_tokens(config, range(first, first + rules.reserved_ids)))

    def encode(self, text: str) -> list[int]:
        """Return the ids of a raw prompt, with any start token that the tokenizer adds."""
        return encode_with(self.backend, text, add_special_tokens=True)

    def token_id(self, spelling: str) -> int | None:
        token_id: int | None = self.backend.token_to_id(spelling)
        return token_id

    def spellings(self, size: int) -> list[bytes]:
        return [self.token_bytes(token_id) for token_id in range(size)]

    def _token_bytes(self, token_id: int) -> bytes:
        token = self.backend.id_to_token(token_id)
        return b"" if token is None or token_id in self._special else self._spell(token)

    def _add_listed_tokens(self) -> None:
        """Add the tokens that only the config lists, and take its word on how each is matched."""
        try:
            listed = _LISTED_TOKENS.validate_python(self.config.get("added_tokens_decoder") or {})
        except ValidationError as error:
            problem = explain(error, under="added_tokens_decoder")
            raise StartupError(f"tokenizer_config.json: {problem}") from None
        wanted = {i: tokenizers.AddedToken(**entry.flags()) for i, entry in sorted(listed.items())}
        present = self.backend.get_added_tokens_decoder()
        self.backend.add_tokens([t for i, t in wanted.items() if repr(t) != repr(present.get(i))])
        for token_id, token in wanted.items():
            if (actual := self.token_id(token.content)) != token_id:
                raise StartupError(
                    f"the tokenizer's files disagree: its config gives {token.content!r} the id"
                    f" {token_id}, but with tokenizer.json that token has {actual}"
                )

    def _add_special_tokens(self) -> None:
        """Make special the tokens that only the config calls so."""
        named = self.named_tokens
        tokens = [self.config.get(key, named[key]) for key in sorted(named, key=_place)]
        for key in ("extra_special_tokens", "additional_special_tokens"):
            if isinstance(listed := self.config.get(key), list):
                tokens += listed
        added = {token.content: token for token in self.backend.get_added_tokens_decoder().values()}
        self.backend.add_special_tokens(
            [
                added.get(spelling) or _special_token(token)
                for token in tokens
                if (spelling := _content(token))
                and not (spelling in added and added[spelling].special)
            ]
        )


class _AddedToken(BaseModel):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False

    def flags(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


_LISTED_TOKENS = TypeAdapter(dict[NonNegativeInt, _AddedToken])


def _place(key: str) -> int:
    """A named token that is not in the vocabulary gets the next id, in transformers' order."""
    order = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    return order.index(key) if key in order else len(order)


def _special_token(token: str | dict[str, Any]) -> tokenizers.AddedToken:
    given = token if isinstance(token, dict) else {"content": token}
    keys = ("single_word", "lstrip", "rstrip", "normalized")
    flags = {key: bool(given[key]) for key in keys if key in given}
    return tokenizers.AddedToken(_content(token), special=True, **flags)


def encode_with(backend: tokenizers.Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        raise RequestError(f"the text holds a lone surrogate, U+{code:04X}") from None
    try:
        # Unlike `encode`, this skips the offsets and lets other threads run.
        (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    except Exception as error:
        raise RequestError(f"the tokenizer cannot encode the text: {error}") from None
    ids: list[int] = encoding.ids
    return ids


def _content(token: object) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _read_decoder(backend: tokenizers.Tokenizer) -> tuple[Callable[[str], bytes], bool]:
    """Return what spells a token in bytes, and whether a text's first space is dropped.

    The library decodes only to whole strings, in which part of a character is already lost.
    """
    if backend.decoder is None:
        return lambda token: b" " + token.encode(), True
    decoder = json.loads(backend.decoder.__getstate__())
    replacements = []
    byte_level = byte_fallback = strips = False
    for step in decoder.get("decoders", [decoder]):
        match step:
            case {"type": "ByteLevel"}:
                byte_level = True
            case {"type": "ByteFallback"}:
                byte_fallback = True
            case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                replacements.append((old, new))
            case {"type": "Metaspace", "replacement": old, "prepend_scheme": scheme}:
                replacements.append((old, " "))
                strips = scheme != "never"
            case {"type": "Strip", "content": " ", "start": 0 | 1 as start, "stop": 0}:
                strips = bool(start)
            case {"type": "Fuse"}:
                pass
            case _:
                raise StartupError(f"tokenizer.json: the decoder {step} is not supported")

    def spell(token: str) -> bytes:
        for old, new in replacements:
            token = token.replace(old, new)
        if byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if byte_level and _BYTE_OF.keys() >= set(token):
            return bytes(map(_BYTE_OF.__getitem__, token))
        return token.encode()

    return spell, strips


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)).difference(visible))
    return {chr(b): b for b in visible} | {chr(0x100 + i): b for i, b in enumerate(others)}


_BYTE_OF = _byte_alphabet()
