"""Count what each engine, and each bare library, makes of the JSON Schema Test Suite.

An instance is accepted if its text, as `json.dumps` writes it, gets through a byte at a time.
"""

from __future__ import annotations

import importlib.util
import json
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import outlines_core
import xgrammar

from deepinfer_structured.backends import open_backend
from deepinfer_structured.worker import compile_constraint

Accepts = Callable[[bytes], bool]

END = 256
BYTES = [bytes([byte]) for byte in range(END)]


def read_cases(folder: Path) -> list[dict[str, Any]]:
    return [case for path in sorted(folder.glob("*.json")) for case in json.loads(path.read_text())]


def ours(schema: str, *, engine: str) -> Accepts:
    backend = open_backend(f"deepinfer_structured.backends.{engine}", BYTES)
    start = backend.load(compile_constraint(backend, "json_schema", schema, 8))
    return lambda text: all(map((cursor := start()).advance, text)) and cursor.complete()


def bare_xgrammar(schema: str, *, strict: bool) -> Accepts:
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(BYTES), max_threads=1)
    grammar = compiler.compile_json_schema(schema, strict_mode=strict)

    def accepts(text: bytes) -> bool:
        matcher = xgrammar.GrammarMatcher(grammar)
        return matcher.accept_string(text) and matcher.is_completed()

    return accepts


def bare_outlines(schema: str) -> Accepts:
    """Match its regular expression directly, which spares building an index for each."""
    import regex

    pattern = regex.compile(outlines_core.json_schema.build_regex_from_schema(schema))
    return lambda text: bool(pattern.fullmatch(text.decode()))


def bare_llguidance(schema: str) -> Accepts:
    import llguidance

    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema)
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return lambda text: (one := matcher.deep_copy()).consume_tokens([*text]) and one.is_accepting()


def count(compile_schema: Callable[[str], Accepts], cases: list[dict[str, Any]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for case in cases:
        try:
            accepts = compile_schema(json.dumps(case["schema"]))
        except (ValueError, RuntimeError, TypeError):
            counts["refused"] += 1
            continue
        verdicts = [
            (test["valid"], accepts(json.dumps(test["data"], ensure_ascii=False).encode()))
            for test in case["tests"]
        ]
        counts["leaking" if (False, True) in verdicts else "enforced"] += 1
        counts["invalid accepted"] += verdicts.count((False, True))
        counts["valid"] += sum(valid for valid, _ in verdicts)
        counts["valid lost"] += verdicts.count((True, False))
    return counts


def run(folder: Path) -> None:
    cases = read_cases(folder)
    rows: dict[str, Callable[[str], Accepts]] = {
        "xgrammar": partial(ours, engine="xgrammar"),
        "outlines": partial(ours, engine="outlines"),
        "bare xgrammar": partial(bare_xgrammar, strict=True),
        "bare xgrammar, not strict": partial(bare_xgrammar, strict=False),
        "bare outlines": bare_outlines,
    }
    if importlib.util.find_spec("llguidance"):
        rows["bare llguidance"] = bare_llguidance
    for name, compile_schema in rows.items():
        print(f"{name}: {dict(sorted(count(compile_schema, cases).items()))}", flush=True)
