"""The constraint engine: a cache of compiles, each waited for on a thread."""

from __future__ import annotations

import hashlib
import json
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from deepinfer_core.api import (
    Constraint,
    ConstraintEngine,
    RequestError,
    SamplingParams,
    Vocabulary,
)
from deepinfer_core.api.grammar import Answer, Fields, Grammar, JsonObject, OneOf, Prose, Repeated
from deepinfer_structured.backends import Backend, open_backend
from deepinfer_structured.compiler import Compiler, Interrupted
from deepinfer_structured.matcher import CompiledConstraint
from deepinfer_structured.stand_ins import StandIns
from deepinfer_structured.threads import Threads

MAX_SOURCE_LENGTH = 1 << 20
MAX_CACHED = 1_024
MAX_CACHED_BYTES = 1 << 30
MAX_CONCURRENT_COMPILES = max(8, min(os.cpu_count() or 1, 32))

_Markers = tuple[tuple[str, int], ...]


@dataclass
class _Entry:
    future: Future[Constraint] = field(default_factory=Future)
    size: int = 0


class StructuredEngine(ConstraintEngine):
    """Until its first constraint it has no thread, no process and no library."""

    def __init__(
        self, module: str, vocabulary: Vocabulary, *, compile_timeout: float, max_whitespace: int
    ) -> None:
        self._module = module
        self._vocabulary = vocabulary
        self._compiler = Compiler(module, compile_timeout, max_whitespace)
        self._threads = Threads[Constraint](MAX_CONCURRENT_COMPILES)
        self._cache: OrderedDict[bytes, _Entry] = OrderedDict()
        self._spellings: list[bytes] | None = None
        self._backend: Backend | None = None
        self._stand_ins: dict[_Markers, StandIns] = {}
        self._lock = threading.Lock()
        self._finalizer = weakref.finalize(self, self._compiler.close)

    def compile(self, params: SamplingParams) -> Future[Constraint]:
        try:
            kind, source = _source(params)
        except RequestError as error:
            refused: Future[Constraint] = Future()
            refused.set_exception(error)
            return refused
        return self._compile(kind, source, None)

    def compile_calls(
        self, grammar: Grammar, markers: Mapping[str, int], params: SamplingParams
    ) -> Future[Constraint]:
        own = _source(params) if params.constrained else None
        source = json.dumps([_as_data(grammar), own])
        return self._compile("tools", _checked("tools", source), tuple(markers.items()))

    def _compile(self, kind: str, source: str, markers: _Markers | None) -> Future[Constraint]:
        key = hashlib.sha256(f"{kind}:{markers}:{source}".encode(errors="surrogatepass")).digest()
        entry = self._cache.get(key)
        if entry is None or (entry.future.done() and _interrupted(entry.future)):
            self._make_room()
            entry = self._cache[key] = _Entry()
            entry.future = self._threads.submit(partial(self._build, entry, kind, source, markers))
        self._cache.move_to_end(key)
        return entry.future

    def close(self) -> None:
        self._finalizer()  # Each compile then fails at once.
        self._threads.join()
        self._cache.clear()

    def _make_room(self) -> None:
        size = sum(entry.size for entry in self._cache.values())
        while len(self._cache) >= MAX_CACHED or size > MAX_CACHED_BYTES:
            size -= self._cache.popitem(last=False)[1].size

    def _build(self, entry: _Entry, kind: str, source: str, markers: _Markers | None) -> Constraint:
        with self._lock:
            spellings = self._spellings = self._spellings or self._vocabulary.spellings()
            if markers is not None and markers not in self._stand_ins:
                self._stand_ins[markers] = StandIns(spellings, dict(markers))
        stand_ins = None if markers is None else self._stand_ins[markers]
        if stand_ins:
            source = f"[{source}, {json.dumps(stand_ins.characters)}]"
        try:
            compiled = self._compiler.compile(spellings, kind, source)
        except RequestError as error:
            raise type(error)(f"{kind}: {error}") from None
        with self._lock:
            backend = self._backend = self._backend or open_backend(self._module, spellings)
        entry.size = len(compiled)
        if stand_ins:
            return CompiledConstraint(stand_ins.wrap(backend.load(compiled)), stand_ins.spellings)
        return CompiledConstraint(backend.load(compiled), spellings)


def _interrupted(future: Future[Constraint]) -> bool:
    return future.cancelled() or isinstance(future.exception(), Interrupted)


def _source(params: SamplingParams) -> tuple[str, str]:
    given = {kind: getattr(params, kind) for kind in ("regex", "json_schema", "ebnf", "choice")}
    [(kind, value)] = [(kind, value) for kind, value in given.items() if value is not None]
    return kind, _checked(kind, _text(kind, value))


def _as_data(grammar: Grammar) -> object:
    """Return a grammar of tool calls as `CallReader` takes it."""
    match grammar:
        case str():
            return grammar
        case tuple():
            return ["series", *map(_as_data, grammar)]
        case OneOf(options):
            return ["one of", *map(_as_data, options)]
        case Repeated(part, least, most):
            return ["repeated", _as_data(part), least, most]
        case JsonObject(schema, strict, label):
            return ["object", _text("tools", schema), strict, label, None]
        case Fields(JsonObject(schema, strict, label), start, string_label, json_label, end):
            tags = [start, string_label, json_label, end]
            return ["object", _text("tools", schema), strict, label, tags]
        case Prose(without, at_start):
            return ["prose", without, at_start]
    assert isinstance(grammar, Answer)
    return ["answer"]


def _text(kind: str, value: object) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{kind}: not valid JSON: {error}") from None


def _checked(kind: str, source: str) -> str:
    if not source:
        raise RequestError(f"{kind}: it is empty")
    if len(source) > MAX_SOURCE_LENGTH:
        raise RequestError(f"{kind}: it is longer than {MAX_SOURCE_LENGTH:,} characters")
    return source
