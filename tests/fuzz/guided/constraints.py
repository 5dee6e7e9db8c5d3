"""A constraint is refused by name, or else all its texts pass `re` or `jsonschema`."""

import json
import random
import re
import warnings
import zlib
from contextlib import suppress
from functools import cache, lru_cache, partial

from jsonschema import Draft202012Validator

from deepinfer_core.api import RequestError
from deepinfer_structured.backends import open_backend
from deepinfer_structured.language import Chars, Either, Repeat, Rule, Sequence, walk
from deepinfer_structured.matcher import CompiledConstraint
from deepinfer_structured.schema.document import ROOT, Document
from deepinfer_structured.worker import compile_constraint
from tests.fuzz.guided import Target
from tests.structured.support import ENGINES, SPELLINGS, accepts

BACKENDS = [open_backend(f"deepinfer_structured.backends.{name}", SPELLINGS) for name in ENGINES]
# The libraries are slow and cannot be interrupted, so they get only some terms, and small ones.
ONE_IN, MAX_TERMS, MAX_COUNT = 32, 200, 8
MAX_STEPS = 400


class NoLibrary:
    recursive = True

    def compile(self, term):
        return term


def spell(term, rng):
    """Return a random string of a term, or None if it grows long."""
    text, pending = "", [term]
    for _ in range(MAX_STEPS):
        match term := pending.pop():
            case Chars(ranges):
                low, high = rng.choice(ranges)
                text += chr(rng.choice([low, high, rng.randint(low, high)]))
            case Sequence(parts):
                pending += reversed(parts)
            case Either(parts):
                pending.append(rng.choice(list(parts)))
            case Repeat(part, least, most):
                count = least + rng.randrange(4)
                pending += [part] * min(count, most or count, MAX_STEPS)
            case Rule(_, body):
                pending.append(body)
            case _:
                pending += reversed(rng.choice(term.edges + [()] * term.accepting))
        if not pending:
            return text
    return None


def is_small(term):
    parts = list(walk(term, follow=True))
    counts = [max(part.least, part.most or 0) for part in parts if isinstance(part, Repeat)]
    return len(parts) < MAX_TERMS and max(counts, default=0) <= MAX_COUNT


def check(kind, is_valid, data):
    source, rng = data.decode(errors="ignore"), random.Random(zlib.crc32(data))
    try:
        term = compile_constraint(NoLibrary(), kind, source, 8)
    except (RequestError, RecursionError):  # The worker has words for both.
        return
    texts = [text for _ in range(4) if (text := spell(term, rng)) is not None]
    for text in texts:
        assert is_valid(source, text), text
    if rng.randrange(ONE_IN) == 0 and is_small(term):
        backend = rng.choice(BACKENDS)
        with suppress(RequestError, RecursionError):
            constraint = CompiledConstraint(backend.load(backend.compile(term)), SPELLINGS)
            # The outlines backend keeps that noncharacter for itself.
            short = [text for text in texts if len(text) < 40 and "\U0010ffff" not in text]
            assert not short or accepts(constraint, short[0]), short[0]


def matches(pattern, text):
    with suppress(re.error), warnings.catch_warnings(action="ignore"):
        # Python reads these otherwise, or not at all.
        return re.search(r"\\[dswDSW]-", pattern) or re.fullmatch(pattern, text)
    return True


document = lru_cache(1)(Document)


def validates(schema, text):
    with suppress(re.error, RequestError):
        return document(schema).meets(json.loads(text), ROOT)
    return True


PATTERNS = [
    r"(ab|c){3}[0-9]{2,4}",
    r"^(?=.*\d)(?!.*x)[\w-.]{2,5}$",
    r"(?i)(?<name>é|\u{1F600})+?\P{L}[^]\s]",
    r"(?s:.)\A(?:a$|(?P<n>b))?\Z",
    r"(?x) a \# [\x00-\x7f] (?a:\w) \N{DASH SIGN}",
]
PATTERN_WORDS = r"""(?= (?! (?<= (?: (?i) (?a) (?u) (?L) (?-i: (?m) (?> (?P=n) (?(1) (?# \1 \b \d \W
\p{Lu} \u{ \U0010ffff \ud800 {0} {2,} {,3} {4294967294} *? ++ [^ ] ^ $ | ) \N{"""
REGEX = Target(
    partial(check, "regex", matches),
    [pattern.encode() for pattern in PATTERNS],
    PATTERN_WORDS.split(),
    may_time_out=True,
)

GRAMMARS = [
    'root ::= item ("," item)* # a list\nitem ::= [a-z\\u00e9]+ | "(" root ")" | "\\x41\\n"',
    'root ::= a{2,3} b? .\na ::= [^"\\]-]\nb ::= "" | b "x" | ( a | )+ c{ 0 , }\nc ::= c',
]
GRAMMAR_WORDS = r'root ::= "" [] [^] \U0010ffff \ud800 \x00 {0} {2,} {999999999} (= ( ) | é'
EBNF = Target(
    partial(check, "ebnf", lambda *_: True),
    [grammar.encode() for grammar in GRAMMARS],
    [*GRAMMAR_WORDS.split(), "\n"],
    may_time_out=True,
)

SCHEMAS = [
    {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]},
    {"type": "array", "prefixItems": [{"const": "a"}], "items": {"$ref": "#"}, "maxItems": 3},
    {"$defs": {"a": {"$anchor": "a", "enum": [1, "a", [None], {"a": 1.5}]}}, "$ref": "#a"},
    {"type": "string", "pattern": "^a+", "maxLength": 4, "not": {"const": "aa"}},
    {"oneOf": [{"type": "integer", "multipleOf": 3}, {"type": "integer", "minimum": 2}]},
    {"if": {"required": ["a"]}, "then": {"maxProperties": 1}, "else": {"type": "null"}},
    {"patternProperties": {"^a": {"type": "boolean"}}, "unevaluatedProperties": False},
    {"$id": "urn:a", "contains": {"format": "date"}, "minContains": 1, "type": "array"},
]
KEYWORDS = [*Draft202012Validator.VALIDATORS, "then", "else", "minContains", "maxContains"]
KEYWORDS += ["$id", "$schema", "$anchor", "$dynamicAnchor", "$defs", "definitions", "a", "b"]
VALUES = [
    *(None, True, False, 0, 1, 2, 3, -1, 2.0, 0.5, -0.0, 1e-320, 1e308, 10**400, 2**63),
    *("", "a", "b", "\ud800", "é\n", "#", "#a", "#/$defs/a", "#/properties/a", "#/a/0", "urn:a"),
    *("a/b", "//[", "%", "^a*$", r"\p{L}", "(", "(?a)(?u)", "uuid", "time"),
    *("null", "boolean", "integer", "number", "string", "array", "object"),
    *([], ["a"], ["a", "b"], [1, 1.0, True], {}, [{}], {"a": ["b"]}, {"a": {}}),
    Draft202012Validator.META_SCHEMA["$id"],
]


def _containers(value):
    if isinstance(value, dict | list):
        yield value
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _containers(inner)


@cache
def suits(keyword, kind):
    meta = Draft202012Validator(Draft202012Validator.META_SCHEMA)
    examples = (value for value in VALUES if type(value) is kind)
    return any(meta.is_valid({keyword: value}) for value in examples)


def mutate_schema(data, rng):
    """Most changes to the bytes give no JSON, and most changes to the JSON give no schema."""
    with suppress(ValueError, IndexError, RecursionError):
        for _ in range(rng.choice([0, 1, 20, 20, 20])):
            holder = rng.choice(list(_containers(root := json.loads(data))))
            part = rng.choice(list(_containers(rng.choice([json.loads(data), *SCHEMAS]))))
            value = rng.choice([rng.choice(VALUES), rng.choice(VALUES), part, [part], {"a": part}])
            if isinstance(holder, list):
                holder.insert(rng.randint(0, len(holder)), value)
            elif holder and rng.random() < 0.03:
                del holder[rng.choice(list(holder))]
            else:
                holder[key := rng.choice(KEYWORDS)] = value
                if not suits(key, type(value)) and rng.random() < 0.97:
                    continue
            return json.dumps(root).encode()
    return None


JSON_SCHEMA = Target(
    partial(check, "json_schema", validates),
    [json.dumps(schema).encode() for schema in SCHEMAS],
    [json.dumps(keyword) for keyword in KEYWORDS],
    mutate_schema,
    may_time_out=True,
)
