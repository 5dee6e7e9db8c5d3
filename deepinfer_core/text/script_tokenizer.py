"""What `LLM.get_tokenizer` returns: the engine's tokenizer, under the names of transformers'."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from deepinfer_core.api import Message, RequestError
from deepinfer_core.text.encoder import Encoder
from deepinfer_core.text.tokenizer import encode_with


class Encoding(dict[str, Any]):
    """Scripts read the ids both as a key and as an attribute."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]


class ScriptTokenizer:
    """The part of transformers' interface that offline scripts use. The core does not need that
    library, and these give the very ids that the engine's own prompts get."""

    def __init__(self, encoder: Encoder) -> None:
        tokenizer = encoder.require_tokenizer("get_tokenizer")
        self._backend, self._chat_format = tokenizer.backend, encoder.chat_format
        named = tokenizer.named_tokens
        self.bos_token, self.eos_token, self.pad_token = spellings = [
            named.get(f"{kind}_token") for kind in ("bos", "eos", "pad")
        ]
        self.bos_token_id, self.eos_token_id, self.pad_token_id = (
            tokenizer.token_id(spelling) if spelling else None for spelling in spellings
        )

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size())

    def __call__(
        self, text: str | Iterable[str], add_special_tokens: bool = True, **options: Any
    ) -> Encoding:
        if options:
            raise TypeError(f"{min(options)} {_NOT_HERE}")
        if isinstance(text, str):
            return Encoding(input_ids=self.encode(text, add_special_tokens))
        return Encoding(input_ids=[self.encode(each, add_special_tokens) for each in text])

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(f"{name} {_NOT_HERE}")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return encode_with(self._backend, text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        given: Any = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        ids = [given] if isinstance(given, int) else list(given)
        return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))

    def batch_decode(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(token_ids, skip_special_tokens) for token_ids in sequences]

    def get_vocab(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """A token that is not in the vocabulary gives None."""
        if isinstance(tokens, str):
            return self._backend.token_to_id(tokens)
        return [self._backend.token_to_id(token) for token in tokens]

    def convert_ids_to_tokens(self, token_ids: int | Iterable[int]) -> Any:
        if isinstance(token_ids, int):
            return self._backend.id_to_token(token_ids)
        return [self._backend.id_to_token(token_id) for token_id in token_ids]

    def apply_chat_template(
        self,
        conversation: Sequence[Message] | Sequence[Sequence[Message]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = False,
        tokenize: bool = True,
        **options: Any,
    ) -> Any:
        """Return the ids or the text of one conversation, or a list of those for several."""
        if self._chat_format is None:
            raise RequestError("the model has no chat template")
        if unsupported := sorted(options.keys() & _ONLY_IN_TRANSFORMERS):
            raise TypeError(f"{unsupported[0]} {_NOT_HERE}")
        chat_format = self._chat_format
        if not add_generation_prompt:
            options["add_generation_prompt"] = False

        def apply(messages: Any) -> list[int] | str:
            texts: list[str] = []  # The last that is measured is the whole prompt.
            prompt = chat_format.encode(
                messages, tools=tools, options=options, check_length=texts.append
            )
            if prompt.media:
                raise RequestError("a prompt with images cannot be text or ids; use LLM.chat")
            return list(prompt.token_ids) if tokenize else texts[-1]

        if conversation and isinstance(conversation[0], list | tuple):
            return [apply(messages) for messages in conversation]
        return apply(conversation)


_NOT_HERE = "needs transformers' own AutoTokenizer"
_ONLY_IN_TRANSFORMERS = {
    "chat_template",
    "max_length",
    "padding",
    "return_assistant_tokens_mask",
    "return_dict",
    "return_tensors",
    "truncation",
}
