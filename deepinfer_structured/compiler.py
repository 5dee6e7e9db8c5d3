"""The engine's end of the worker process."""

from __future__ import annotations

import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

from deepinfer_core.api import RequestError

COMPILED, REFUSED = b"compiled", b"refused"

# The worker forks, which is safe only while it has one thread. A GPU's driver starts one too, and
# xgrammar's bindings would wake it just to ask whether there is a GPU.
_ONE_THREAD = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
}


class Interrupted(RequestError):
    """A compile did not run to its end, so another try might."""


def send(connection: socket.socket, message: bytes) -> None:
    connection.sendall(len(message).to_bytes(8))
    connection.sendall(message)


def receive(connection: socket.socket) -> bytes:
    return _read(connection, int.from_bytes(_read(connection, 8)))


def _read(connection: socket.socket, size: int) -> bytes:
    pieces = []
    while size:
        if not (piece := connection.recv(size, socket.MSG_WAITALL)):
            raise EOFError
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


class Compiler:
    """Starts the worker when it is needed, and again if it has died. Any thread may call it."""

    def __init__(self, module: str, seconds: float, max_whitespace: int) -> None:
        self._module = module
        self._seconds = seconds
        self._max_whitespace = max_whitespace
        self._worker: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._closed = False
        self._process_lock = threading.Lock()
        self._control_lock = threading.Lock()

    def compile(self, spellings: list[bytes], kind: str, source: str) -> bytes:
        job = {"kind": kind, "source": source, "max_whitespace": self._max_whitespace}
        deadline = math.inf
        try:
            with self._connect(spellings) as connection:
                send(connection, json.dumps(job | {"seconds": self._seconds}).encode())
                deadline = float(receive(connection))
                status, reply = receive(connection), receive(connection)
        except (OSError, EOFError):
            if time.monotonic() >= deadline:
                raise Interrupted(
                    f"compiling it took more than {self._seconds:g} s "
                    "(plugins.structured.compile_timeout)"
                ) from None
            raise Interrupted("the process that was compiling it ended") from None
        if status == REFUSED:
            raise RequestError(reply.decode())
        return reply

    def close(self) -> None:
        with self._process_lock:
            self._closed = True
            self._stop()

    def _connect(self, spellings: list[bytes]) -> socket.socket:
        """Return a connection to a new fork of the worker."""
        with self._control_lock:
            with self._process_lock:  # Not held while sending, so that closing never waits.
                if self._closed:
                    raise EOFError
                if fresh := self._worker is None or self._worker[0].poll() is not None:
                    self._stop()
                    self._worker = _start_worker()
                assert self._worker is not None
                control = self._worker[1]
            if fresh:
                setup = {"module": self._module, "spellings": [text.hex() for text in spellings]}
                send(control, json.dumps(setup).encode())
            ours, theirs = socket.socketpair()
            ours.settimeout(None)
            with theirs:
                socket.send_fds(control, [b"."], [theirs.fileno()])
            return ours

    def _stop(self) -> None:
        if self._worker is not None:
            (process, control), self._worker = self._worker, None
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            control.close()


def _start_worker() -> tuple[subprocess.Popen[bytes], socket.socket]:
    control, theirs = socket.socketpair()
    for end in (control, theirs):
        end.settimeout(None)
    # multiprocessing would import the user's script again.
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "deepinfer_structured.worker", str(theirs.fileno())],
            env=os.environ | _ONE_THREAD | {"PYTHONPATH": paths},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, control
