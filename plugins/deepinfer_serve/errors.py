"""Why a request gets no answer, and how its client is told."""

from __future__ import annotations

import logging
from typing import Any

from deepinfer_core.api import RequestError

logger = logging.getLogger("deepinfer")

MAX_MESSAGE_LENGTH = 2_000
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message[:MAX_MESSAGE_LENGTH].encode(errors="replace").decode()

    @classmethod
    def of(cls, error: Exception) -> Refusal:
        """Any error but a `RequestError` is our own fault, and is logged."""
        if not isinstance(error, Refusal | RequestError):
            logger.error("a request failed", exc_info=error)
        release_frames(error)
        if isinstance(error, Refusal):
            return error
        if isinstance(error, RequestError):
            return cls(400, str(error))
        return cls(500, f"the request failed in the server: {type(error).__name__}")

    @property
    def body(self) -> dict[str, Any]:
        """It has the fields that OpenAI's clients read, and those that Anthropic's do."""
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"message": self.message, "type": kind, "param": None, "code": None}
        return {"type": "error", "error": error}

    def __str__(self) -> str:
        return self.message


def release_frames(error: Exception) -> None:
    """Free the request's body, now that its error has been dealt with.

    The frames of a traceback hold the body, and often the error too. Such a cycle would last until
    the next garbage collection, which goes by the number of objects and not by their size.
    """
    error.__traceback__ = None


def unavailable(cause: str) -> Refusal:
    """Nothing is wrong with the request, and it may succeed later or elsewhere."""
    return Refusal(503, cause)
