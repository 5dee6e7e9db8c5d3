"""Constraints compiled in this process, over bytes and a few tokens that span their parts."""

import json
import random
from functools import cache

import numpy as np

from deepinfer_structured.backends import open_backend
from deepinfer_structured.matcher import CompiledConstraint
from deepinfer_structured.worker import compile_constraint

ENGINES = ("xgrammar", "outlines")
END = 256
WORDS = [
    '{"',
    '":',
    '",',
    '"}',
    '"]',
    '", "',
    'a"',
    "],",
    "}]",
    "1,",
    "0}",
    "0}]",
    " [",
    "ab",
    "да",
    "\\n",
]
SPELLINGS = [*(bytes([byte]) for byte in range(256)), b"", *(word.encode() for word in WORDS)]
SPELLINGS += [b"\xed\xa0", b"a\xed", b"\xa0\x80"]  # Parts of a surrogate.


def _weight(spelling):
    if not spelling:
        return 300
    return 40 if spelling in b'"]}' else 8 if spelling.isalnum() or spelling in b",\\.-" else 1


WEIGHTS = np.array([_weight(spelling) for spelling in SPELLINGS])


@cache
def _backend(engine):
    return open_backend(f"deepinfer_structured.backends.{engine}", SPELLINGS)


def compiled(engine="xgrammar", **constraint):
    [(kind, source)] = constraint.items()
    text = source if isinstance(source, str) else json.dumps(source)
    backend = _backend(engine)
    return CompiledConstraint(backend.load(compile_constraint(backend, kind, text, 8)), SPELLINGS)


def allowed(matcher):
    mask = np.full(-(-len(SPELLINGS) // 32), -1, np.int32)
    matcher.fill_mask(mask)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")[: len(SPELLINGS)])


def accepts(constraint, text):
    """Whether the masks let `text` through, a byte at a time."""
    matcher = constraint.matcher([END])
    for token_id in [*(text.encode() if isinstance(text, str) else text), END]:
        in_mask = token_id in allowed(matcher)
        assert matcher.advance(token_id) == in_mask
        if not in_mask:
            return False
    return True


def produces(constraint, value):
    return accepts(constraint, json.dumps(value, ensure_ascii=False))


def samples(constraint, count, *, max_tokens=300):
    """Return the outputs that finish, of `count` random walks through the masks."""
    rng, finished = random.Random(0), []
    for _ in range(count):
        matcher, text = constraint.matcher([END]), b""
        for _ in range(max_tokens):
            options = allowed(matcher)
            assert len(options), f"a dead end after {text}"
            [token_id] = rng.choices(options.tolist(), WEIGHTS[options].tolist())
            assert matcher.advance(token_id)
            if token_id == END:
                finished.append(text.decode())
                break
            text += SPELLINGS[token_id]
    return finished
