"""OpenAI's request and response bodies. Batch files and the server share them."""

from deepinfer_core.api.openai.offsets import TextOffsets
from deepinfer_core.api.openai.requests import CHAT, COMPLETIONS, Request, RequestParser
from deepinfer_core.api.openai.responses import Responder
from deepinfer_core.api.params import MAX_LOGPROBS

__all__ = [
    "CHAT",
    "COMPLETIONS",
    "MAX_LOGPROBS",
    "Request",
    "RequestParser",
    "Responder",
    "TextOffsets",
]
