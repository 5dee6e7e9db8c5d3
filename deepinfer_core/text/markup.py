"""A notation as one vocabulary writes it.

The parser decodes each marker token to a *mark*: a lone surrogate, which no bytes can decode to.
A tag that holds a mark is therefore found only where the model drew that very token, and one that
the vocabulary has no token for is found by its spelling, by the same search.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import product

from deepinfer_core.api import Channels, Notation, ReplyFormat, RequestError
from deepinfer_core.api.grammar import Answer, Grammar, OneOf, Prose, Repeated
from deepinfer_core.text.tokenizer import Tokenizer

# What a model may write between its reasoning and a constrained answer.
GAP = "\n\n"
_FIRST_MARK = 0xD800


class Markup:
    def __init__(self, tokenizer: Tokenizer, notation: Notation) -> None:
        self.tokenizer, self.notation = tokenizer, notation
        opener, closer = notation.reasoning_tags or ("", "")
        ids = {
            spelling: token_id
            for spelling in (opener, closer, *notation.markers)
            if spelling and (token_id := tokenizer.token_id(spelling)) is not None
        }
        self._mark_of = {spelling: chr(_FIRST_MARK + i) for i, spelling in enumerate(ids)}
        self._marks = {ids[spelling]: mark for spelling, mark in self._mark_of.items()}
        self._marker = re.compile(
            f"({'|'.join(re.escape(self.marked(each)) for each in notation.markers) or '(?!)'})"
        )
        self.reasoning_opener, self.reasoning_closer = self.marked(opener), self.marked(closer)
        self.reasoning_end, self.call_end = ids.get(closer), ids.get(notation.call_closer or "")
        self.call_openers = tuple(map(self.marked, notation.call_openers))
        self.call_closer = notation.call_closer and self.marked(notation.call_closer)
        self.call_markers = {each: ids[each] for each in notation.markers if each in ids}
        tags = self.reasoning_closer, *self.call_openers
        self._tag_starts = frozenset("\n").union(tag[:1] for tag in tags)
        self._plain_texts: dict[int, str | None] = {}

    def plain_text(self, token_id: int) -> str | None:
        """Return a token's text, unless it is part of a character or could begin a tag."""
        if token_id not in self._plain_texts:
            text, rest = self.decode(b"", [token_id], last=False)
            plain = not rest and token_id not in self._marks and self._tag_starts.isdisjoint(text)
            self._plain_texts[token_id] = text if plain else None
        return self._plain_texts[token_id]

    def decode(self, pending: bytes, token_ids: Sequence[int], last: bool) -> tuple[str, bytes]:
        """Return the marked text of some bytes and tokens, and any unfinished character after it.

        Bytes that are not UTF-8 become U+FFFD, alike however the tokens are divided among calls.
        """
        text, start, spell = "", 0, self.tokenizer.token_bytes
        if not self._marks.keys().isdisjoint(token_ids):
            for index, token_id in enumerate(token_ids):
                if mark := self._marks.get(token_id):
                    data = pending + b"".join(map(spell, token_ids[start:index]))
                    text += data.decode(errors="replace") + mark
                    pending, start = b"", index + 1
        data = pending + b"".join(map(spell, token_ids[start:]))
        rest, used = codecs.utf_8_decode(data, "replace", last)
        return text + rest, data[used:]

    def spelled(self, text: str) -> str:
        """Return marked text as a reader sees it. A marker that is not markup is text."""
        if not text.isascii():
            for spelling, mark in self._mark_of.items():
                text = text.replace(mark, spelling)
        return text

    def pieces(self, block: str) -> list[str]:
        return [self.spelled(piece) for piece in self._marker.split(block)]

    def special_tokens_in(self, texts: Sequence[str]) -> dict[int, str]:
        """Return the tokens that some texts spell and that decoding would leave out."""
        joined = "\0".join(texts)
        silent = self._silent
        if self.notation.channels:  # Its headers are left out, whatever the part.
            silent = [*silent, *((token_id, each) for each, token_id in self.call_markers.items())]
        return {token_id: spelling for token_id, spelling in silent if spelling in joined}

    def tags(self, reply: ReplyFormat) -> list[str]:
        """Return the tags that divide a reply. One that has no marker, such as a brace, is not."""
        notation = self.notation
        if notation.channels:
            return list(notation.markers)
        of_reasoning = notation.reasoning_tags if reply.start in ("either", "reasoning") else None
        of_calls = (*notation.call_openers, notation.call_closer or "") if reply.tools else ()
        marked = (tag for tag in of_calls if any(each in tag for each in notation.markers))
        return [*(of_reasoning or ()), *marked]

    def stop_tags(self, stop: Sequence[str], reply: ReplyFormat) -> dict[str, str]:
        """Return the stop strings that spell one of a reply's tags, by the marked tag."""
        found = {}
        for tag, given in product(self.tags(reply), stop):
            if given.strip() == tag:
                found[self.marked(tag)] = given
            elif tag in given:
                raise RequestError(
                    f"the stop string {given!r:.60} holds the tag {tag}, which is no part of the"
                    " answer's text; give the tag alone to stop at it"
                )
        return found

    def tokens_beginning(self, text: str) -> list[int]:
        """Return the tokens that spell a beginning of the reasoning's opener or of the gap."""
        return [token_id for token_id, piece in self._tag_pieces if text.startswith(piece)]

    def needs_grammar(self, reply: ReplyFormat) -> bool:
        """Whether a constrained answer can hold markup."""
        return bool(reply.tools or (self.notation.channels and not reply.continues))

    def grammar(self, reply: ReplyFormat, *, constrained: bool) -> Grammar:
        """Return the answers that such a reply may have, given any constraint of its own."""
        notation = self.notation
        if notation.channels:
            return self._messages_grammar(notation.channels, reply, constrained=constrained)
        closer = notation.call_closer
        if closer and closer == self.call_closer and not notation.calls_are_json:
            raise RequestError(
                f"tool calls cannot be enforced: the tokenizer has no token for {closer!r}, so an "
                "argument could end its own call"
            )
        calls = notation.grammar(reply.tools, parallel=reply.parallel)
        only_calls = Repeated("\n", 0, len(GAP)), calls
        if reply.required:
            return only_calls
        if constrained:
            return OneOf((only_calls, Answer()))
        if notation.calls_come_first:
            return OneOf((only_calls, Prose(notation.call_openers, at_start=True)))
        return Prose(notation.call_openers), Repeated(calls, 0, 1)

    def _messages_grammar(
        self, channels: Channels, reply: ReplyFormat, *, constrained: bool
    ) -> Grammar:
        text: Grammar = Answer() if constrained else Prose(())
        if reply.continues:
            if reply.required:
                raise RequestError("this model cannot add a tool call to a continued message")
            return text
        answer = channels.answer_header, text
        if not reply.tools:
            return answer
        calls = self.notation.grammar(reply.tools, parallel=reply.parallel)
        return calls if reply.required else OneOf((calls, answer))

    def marked(self, tag: str) -> str:
        for spelling, mark in self._mark_of.items():
            tag = tag.replace(spelling, mark)
        return tag

    @cached_property
    def _silent(self) -> list[tuple[int, str]]:
        added = self.tokenizer.backend.get_added_tokens_decoder().items()
        return [(i, token.content) for i, token in added if token.special and i not in self._marks]

    @cached_property
    def _tag_pieces(self) -> list[tuple[int, str]]:
        """Only a constraint needs these, and it has had the whole vocabulary spelled by then."""
        tags = (self.reasoning_opener + GAP).encode(errors="surrogatepass")
        spellings = self.tokenizer.spellings(self.tokenizer.backend.get_vocab_size())
        found = (
            (token_id, data.decode())
            for token_id, data in enumerate(spellings)
            if data and data in tags and data.isascii() and token_id not in self._marks
        )
        return [*self._marks.items(), *found]
