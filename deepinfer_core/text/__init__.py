"""Between text and token ids: the tokenizer, chat templates, and parsing as tokens arrive."""

from deepinfer_core.text.channels import ChannelParser
from deepinfer_core.text.encoder import Encoder
from deepinfer_core.text.markup import Markup
from deepinfer_core.text.reply import Part, Reply, ReplyParser
from deepinfer_core.text.stops import StopStrings
from deepinfer_core.text.template import load_chat_format
from deepinfer_core.text.tokenizer import Tokenizer

__all__ = [
    "ChannelParser",
    "Encoder",
    "Markup",
    "Part",
    "Reply",
    "ReplyParser",
    "StopStrings",
    "Tokenizer",
    "load_chat_format",
]
