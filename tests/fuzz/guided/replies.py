"""Any tokens give a reply, in linear time, and the same one however they are divided."""

import json
import struct
from functools import cache

import tokenizers

from deepinfer_core.api import Prompt, ReplyFormat, Tool
from deepinfer_core.api.grammar import Fields, JsonObject, OneOf, Repeated
from deepinfer_core.text import ChannelParser, Markup, Reply, ReplyParser, Tokenizer
from deepinfer_models.notations import THINK_TAGS, notations
from deepinfer_v41.notation import Dsml
from tests.fuzz.guided import Target

NOTATIONS = [Dsml(), *(kind(THINK_TAGS) for kind, _ in notations("").values())]
PROPERTIES = {"a": {"type": ["integer", "string"]}, "b": {"anyOf": [{"$ref": "#"}, {"const": 1}]}}
TOOLS = (Tool("f", {"type": "object", "properties": PROPERTIES}),)
STARTS = "either", "answer", "reasoning", "calls"
# The notation, switches, tokens in a piece, and the start and length of a stretch that is repeated.
HEADER = struct.Struct("5B")
# A model that loses its way repeats itself up to its limit.
REPEATED_BYTES, ONE_IN = 40_000, 64


@cache
def markup_of(notation, has_tokens):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({a: i for i, a in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    if has_tokens:
        tags = () if notation.channels else notation.reasoning_tags
        backend.add_special_tokens([*notation.markers, *tags])
    return Markup(Tokenizer(backend, {}), notation)


@cache
def byte_tokens(markup):
    return {markup.tokenizer.token_bytes(token_id)[0]: token_id for token_id in range(256)}


def encode(markup, data):
    token_ids, of_byte = [], byte_tokens(markup)
    tags = {tag.encode(): markup.tokenizer.token_id(tag) for tag in tags_of(markup.notation)}
    pieces = [data]
    for tag, token_id in tags.items():
        if token_id is not None:
            pieces = [part for piece in pieces for part in _cut(piece, tag, token_id)]
    for piece in pieces:
        token_ids += [piece] if isinstance(piece, int) else map(of_byte.get, piece)
    return token_ids


def _cut(piece, tag, token_id):
    if isinstance(piece, int):
        return [piece]
    return [each for part in piece.split(tag) for each in (token_id, part)][1:]


def tags_of(notation):
    tags = *notation.markers, *notation.reasoning_tags, *notation.call_openers
    return [*tags, notation.call_closer or "</think>"]


def check(data):
    which, switches, size, start, length = HEADER.unpack(data[: HEADER.size].ljust(HEADER.size))
    notation, body = NOTATIONS[which % len(NOTATIONS)], data[HEADER.size :]
    has_tokens, constrained, verbatim, continues, cut_short, no_tools = (
        bool(switches >> bit & 1) for bit in range(2, 8)
    )
    markup = markup_of(notation, has_tokens)
    tools = TOOLS if notation.call_openers and not no_tools else ()
    if repeats := size % ONE_IN == 1:
        stretch, constrained = body[start : start + 1 + length % 32], False
        body = body[:start] + stretch * (REPEATED_BYTES // max(len(stretch), 1)) + body[start:]
        switches |= 1  # Reasoning is read a token at a time, which instrumentation makes slow.
    prompt = Prompt([1], reply=ReplyFormat(STARTS[switches % 4], continues, tools))
    token_ids, finish_reason = encode(markup, body), "length" if cut_short else "stop"

    def read(size):
        how = {"constrained": constrained, "verbatim": constrained and verbatim, "streams": True}
        parser = (ChannelParser if notation.channels else ReplyParser)(markup, prompt, **how)
        reply = Reply()
        for at in range(0, len(token_ids), size):
            reply.extend(parser.feed(token_ids[at : at + size]))
        reply.extend(parser.feed((), finish_reason))
        return reply.reasoning, reply.text, reply.tool_calls

    _, _, calls = whole = read(len(token_ids) + 1)
    json.dumps(whole, ensure_ascii=False).encode()
    assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in calls)
    assert repeats or read(size % 16 + 1) == whole


def example(grammar):
    match grammar:
        case OneOf(options):
            return example(options[-1])
        case Repeated(part, least, most):
            return example(part) * max(least, 2 if most is None else most)
        case Fields(_, start, string_label, json_label, end):
            return f"{start}a{string_label}é{end}{start}b{json_label}1{end}"
        case JsonObject():
            return '{"a": "é\\"", "b": [1]}'
    return grammar if isinstance(grammar, str) else "".join(map(example, grammar))


def seeds():
    for index, notation in enumerate(NOTATIONS):
        calls = example(notation.grammar(TOOLS, parallel=True)) if notation.call_openers else ""
        for switches, before in enumerate(["hm\n".join(notation.reasoning_tags), ""]):
            yield HEADER.pack(index, 4 + switches, 2, 0, 0) + (before + calls).encode()


WORDS = [tag for notation in NOTATIONS for tag in tags_of(notation)]
WORDS += ["NaN", "1e999", "None", "\\ud800", "\n", "</parameter>", "<parameter=", " to=", "final"]
REPLIES = Target(check, list(seeds()), list(dict.fromkeys(WORDS)))
