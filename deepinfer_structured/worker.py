"""The process that compiles constraints.

It imports the library and indexes the vocabulary once, then forks for each constraint. So a compile
starts in milliseconds, waits for no other, and can be ended or crash without loss. Only JSON and
the libraries' own formats cross the sockets.
"""

from __future__ import annotations

import json
import os
import resource
import signal
import socket
import sys
import time
from contextlib import suppress

import psutil

from deepinfer_core.api import RequestError
from deepinfer_structured.automata import plain
from deepinfer_structured.backends import Backend, open_backend
from deepinfer_structured.calls import CallReader
from deepinfer_structured.compiler import COMPILED, REFUSED, receive, send
from deepinfer_structured.ebnf import read_grammar
from deepinfer_structured.language import NOTHING, Term, either, literal, without_dead_ends
from deepinfer_structured.patterns import full_match
from deepinfer_structured.schema.grammar import read_schema

MAX_MEMORY = 8 << 30
MAX_COMPILED_BYTES = 512 << 20


def compile_constraint(backend: Backend, kind: str, source: str, max_whitespace: int) -> bytes:
    term = without_dead_ends(_read(kind, source, max_whitespace, backend.recursive))
    if term is NOTHING:
        raise RequestError("no output can satisfy it")
    return backend.compile(term)


def _read(kind: str, source: str, max_whitespace: int, recursive: bool) -> Term:
    if kind == "regex":
        return plain(full_match(source))
    if kind == "choice":
        return either(*map(literal, json.loads(source)))
    if kind == "ebnf":
        return read_grammar(source)
    if kind == "json_schema":
        return read_schema(source, max_whitespace=max_whitespace, recursive=recursive)
    (grammar, own), stand_ins = json.loads(source)
    answer = NOTHING
    if own:
        try:
            answer = without_dead_ends(_read(own[0], own[1], max_whitespace, recursive))
            if answer is NOTHING:
                raise RequestError("no output can satisfy it")
        except RequestError as error:
            raise RequestError(f"beside them, {own[0]}: {error}") from None
    reader = CallReader(stand_ins, answer, max_whitespace=max_whitespace, recursive=recursive)
    return reader.read(grammar)


def _serve(control: socket.socket) -> None:
    setup = json.loads(receive(control))
    backend = open_backend(setup["module"], list(map(bytes.fromhex, setup["spellings"])))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the children.
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _answer(connection, backend)
                finally:
                    os._exit(0)


def _answer(connection: socket.socket, backend: Backend) -> None:
    job = json.loads(receive(connection))
    seconds = job.pop("seconds")
    # Processes share this clock, so the engine can tell the deadline from a crash however late.
    send(connection, str(time.monotonic() + seconds).encode())
    # With no handler, the alarm ends the process even inside the library's native code.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    with suppress(ValueError, OSError):  # Not every system has this limit, or lets us raise it.
        limit = psutil.Process().memory_info().vms + MAX_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    sys.setrecursionlimit(4_000)
    try:
        status, reply = COMPILED, compile_constraint(backend, **job)
        if len(reply) > MAX_COMPILED_BYTES:
            raise RequestError(f"its masks take more than {MAX_COMPILED_BYTES >> 20} MiB")
    except BaseException as error:  # A panic in Rust is not an `Exception`.
        reasons: dict[type, str] = {
            RecursionError: "it is nested too deeply",
            MemoryError: f"compiling it takes more than {MAX_MEMORY >> 30} GiB",
        }
        reason = str(error) if isinstance(error, RequestError) else f"{error!r:.300}"
        status, reply = REFUSED, reasons.get(type(error), reason).encode(errors="replace")
    signal.setitimer(signal.ITIMER_REAL, 0)
    send(connection, status)
    send(connection, reply)


if __name__ == "__main__":
    with suppress(EOFError):
        _serve(socket.socket(fileno=int(sys.argv[1])))
    os.killpg(os.getpid(), signal.SIGKILL)  # The engine is gone, so end the compiles too.
