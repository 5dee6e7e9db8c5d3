"""OpenAI's request and response bodies. Batch files and the server share them."""

from deepinfer_core.api.openai.requests import CHAT, COMPLETIONS, Request, RequestParser
from deepinfer_core.api.openai.responses import Responder

__all__ = ["CHAT", "COMPLETIONS", "Request", "RequestParser", "Responder"]
