"""Between text and token ids: the tokenizer, chat templates, and decoding as tokens arrive."""

from deepinfer_core.text.stream import TextStream
from deepinfer_core.text.template import load_chat_format
from deepinfer_core.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer", "load_chat_format"]
