"""OpenAI's request and response bodies. It depends on `api` alone, and knows no file or socket."""

from deepinfer_core.cli.openai.requests import CHAT, COMPLETIONS, Request, RequestParser
from deepinfer_core.cli.openai.responses import Responder

__all__ = ["CHAT", "COMPLETIONS", "Request", "RequestParser", "Responder"]
