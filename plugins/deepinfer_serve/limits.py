"""The bounds on what clients hold, and on how long anything is waited for."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    max_requests: int = 2048
    max_body_bytes: int = 64 << 20
    max_memory_bytes: int = 4096 << 20
    """For the bodies, prompts and unsent replies of all open requests."""
    transfer_seconds: float = 120
    """For a body to arrive, and for a client to read on."""
    helper_seconds: float = 60
    """For a helper process to parse, encode or write one request."""
    hang_seconds: float = 60
    """An engine that makes no progress for this long is unhealthy."""
    drain_seconds: float = 50
    """With the time that the engine gets to exit, a server is gone 60 s after the signal."""

    @property
    def max_idle_connections(self) -> int:
        return self.max_requests + 1024
