"""A child process and the socket to it. The child ends when that socket does."""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from deepinfer_serve import wire

READ_AHEAD_BYTES = 16 << 20


@dataclass(frozen=True)
class Child:
    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def start(cls, module: str) -> Child:
        ours, theirs = socket.socketpair()
        with theirs:
            command = (sys.executable, "-P", "-m", module, str(theirs.fileno()))
            process = await asyncio.create_subprocess_exec(*command, pass_fds=[theirs.fileno()])
        return cls(process, *await asyncio.open_connection(sock=ours, limit=READ_AHEAD_BYTES))

    async def stop(self, patience: float) -> None:
        self.writer.transport.abort()
        try:
            async with asyncio.timeout(patience):
                await self.process.wait()
        except TimeoutError:
            with suppress(ProcessLookupError):
                self.process.kill()
            await self.process.wait()


def connect_to_parent() -> socket.socket:
    """Begin the child's life."""
    # A signal to the whole group is for the server, which needs this process in order to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("deepinfer").setLevel(logging.INFO)
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)  # Its end must be this process's end.
    return channel


def read_frames(channel: socket.socket) -> Iterator[bytes]:
    with channel.makefile("rb") as file, suppress(ConnectionError):
        while length := int.from_bytes(file.read(wire.LENGTH_BYTES)):
            if len(frame := file.read(length)) == length:
                yield frame
