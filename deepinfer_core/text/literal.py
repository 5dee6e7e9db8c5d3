"""Keeping users' text apart from a template's control tokens, when both end up in one string.

`hide` disguises the spelling of any control token in the user's strings. Whatever is still spelled
out after rendering is therefore the template's own.
"""

from __future__ import annotations

import re
import secrets
from functools import cached_property

import tokenizers

from deepinfer_core.api import RequestError
from deepinfer_core.text.tokenizer import Tokenizer, encode_with

# Some checkpoints leave their role markers, such as <|User|>, out of the special tokens.
_MARKER = re.compile(r"<[|\uff5c].+[|\uff5c]>")


class LiteralText:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._control = {
            token_id: token
            for token_id, token in tokenizer.backend.get_added_tokens_decoder().items()
            if token.special or _MARKER.fullmatch(token.content)
        }
        # Digits pass unchanged through JSON, repr and changes of case. They never reach the ids.
        self._secret = str(10**30 + secrets.randbelow(9 * 10**30))
        self._hidden = re.compile(self._secret + r"(\d{7})")
        self._ids = {token.content: i for i, token in self._control.items()}
        spellings = "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)"
        self._spelling = re.compile(spellings)
        firsts = re.escape("".join({spelling[0] for spelling in self._ids}))
        self._first = re.compile(f"[{firsts}]" if firsts else "(?!)")
        # What follows a string in the prompt could finish a spelling that its end begins.
        self._beginnings = {
            spelling[:length]
            for spelling in self._ids
            for length in range(1, len(spelling))
            if not spelling[0].isalnum()
        }
        self._longest = max(map(len, self._beginnings), default=0)

    def hide(self, text: str) -> str:
        """Disguise the first character of every control token that `text` spells or begins."""
        if not self._first.search(text):
            return text
        starts = set()
        position = 0
        while match := self._spelling.search(text, position):
            starts.add(match.start())
            position = match.start() + 1
        trimmed = text.rstrip()  # As many templates do.
        ending = range(max(0, len(trimmed) - self._longest), len(trimmed))
        starts.update(start for start in ending if trimmed[start:] in self._beginnings)
        pieces: list[str] = []
        position = 0
        for start in sorted(starts):
            pieces += text[position:start], f"{self._secret}{ord(text[start]):07}"
            position = start + 1
        return "".join(pieces) + text[position:]

    def revealed(self, text: str) -> str:
        """Undo `hide`."""
        if self._secret not in text:
            return text
        return self._hidden.sub(lambda match: chr(int(match[1])), text)

    def encode(self, rendered: str) -> list[int]:
        """Return the ids of a prompt, in which what was hidden is ordinary text."""
        if self._secret not in rendered:
            return encode_with(self._tokenizer.backend, rendered, add_special_tokens=False)
        text = self._spelling.sub(lambda match: self._alias(self._ids[match[0]]), rendered)
        backend, originals = self._aliased
        ids = encode_with(backend, self.revealed(text), add_special_tokens=False)
        for token_id in self._control.keys() & ids:
            spelling = self._control[token_id].content
            if spelling != self._tokenizer.named_tokens.get("unk_token"):
                raise RequestError(f"this tokenizer cannot write {spelling!r} as ordinary text")
        return [originals.get(token_id, token_id) for token_id in ids]

    def _alias(self, token_id: int) -> str:
        return f"<{token_id}:{self._secret}>"

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer that knows the control tokens only by secret aliases, and their true ids.

        Encoding the pieces between control tokens one by one would be simpler, but would lose the
        tokenizer's rules for the spaces around them.
        """
        backend = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
        backend.encode_special_tokens = True
        backend.add_special_tokens([token.content for token in self._control.values()])
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    self._alias(i), lstrip=old.lstrip, rstrip=old.rstrip, normalized=old.normalized
                )
                for i, old in self._control.items()
            ]
        )
        ids = {token.content: i for i, token in backend.get_added_tokens_decoder().items()}
        return backend, {ids[self._alias(i)]: i for i in self._control}
