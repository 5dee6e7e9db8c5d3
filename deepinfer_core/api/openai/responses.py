"""From a result to an OpenAI response body."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from deepinfer_core.api import Output, Result
from deepinfer_core.api.openai.offsets import TextOffsets, character_starts
from deepinfer_core.api.openai.requests import Request

LOGPROB_FLOOR = -9999.0
"""JSON has no infinity. OpenAI writes this value for a token that is all but impossible."""

Json = dict[str, Any]
_Entry = tuple[Any, ...]
"""A completion's token, its log-probability, its alternatives and its offset."""


class Responder:
    def __init__(self, model: str, token_bytes: Callable[[int], bytes]) -> None:
        self._model = model
        # Log-probabilities spell the same tokens over and over; the vocabulary bounds both caches.
        self._bytes = functools.cache(token_bytes)
        self._text = functools.cache(lambda token: _spell(token, token_bytes(token)))

    def body(self, request: Request, result: Result, name: str) -> Json:
        """Return the response to a request that was not refused. `name` goes into its id."""
        chat = request.messages is not None
        outputs = result.outputs
        if request.score_only:
            outputs = [Output(output.index, finish_reason="length") for output in outputs]
        choices = [self.choice(request, result, output) for output in outputs]
        body: Json = {
            "id": f"chatcmpl-{name}" if chat else f"cmpl-{name}",
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": self._model,
            "choices": choices,
            "usage": self.usage(
                request,
                prompt_tokens=len(result.prompt_token_ids),
                cached_tokens=result.num_cached_tokens,
                output_tokens=sum(len(output.token_ids) for output in outputs),
                reasoning_tokens=sum(output.num_reasoning_tokens for output in outputs),
            ),
            "seed": result.seed,
        }
        about_prompt: Json = {}
        if request.token_ids:
            about_prompt["prompt_token_ids"] = result.prompt_token_ids
        if result.prompt_logprobs is not None and not request.echoes_logprobs:
            about_prompt["prompt_logprobs"] = [self._by_id(row) for row in result.prompt_logprobs]
        # As in vLLM: a chat has one prompt, while in the older API each choice has its own.
        for holder in [body] if chat else choices:
            holder.update(about_prompt)
        return body

    def choice(
        self, request: Request, result: Result, output: Output, offsets: TextOffsets | None = None
    ) -> Json:
        """Return one of a body's `choices`. Only an echo needs more of `result` than `output`.

        For a completion's stream, pass each delta of an output with the same `offsets`.
        """
        if request.messages is None:
            choice = self._text_choice(request, result, output, offsets or TextOffsets())
        else:
            choice = self._chat_choice(request, output)
        if output.stop_reason is not None:
            choice["stop_reason"] = output.stop_reason
        return choice | {"token_ids": output.token_ids} if request.token_ids else choice

    @staticmethod
    def usage(
        request: Request,
        *,
        prompt_tokens: int,
        cached_tokens: int,
        output_tokens: int,
        reasoning_tokens: int,
    ) -> Json:
        """Return the `usage` of a body, or of a stream's last chunk."""
        usage: Json = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
        if request.messages is not None:
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        return usage

    def _chat_choice(self, request: Request, output: Output) -> Json:
        message: Json = {"role": "assistant", "content": output.text}
        if output.reasoning is not None:
            message["reasoning"] = output.reasoning
        if output.tool_calls:
            message |= {"content": output.text or None, "tool_calls": output.tool_calls}
        logprobs = None
        if request.params.logprobs is not None:
            content = [
                self._scored(token, logprob)
                | {"top_logprobs": [self._scored(*pair) for pair in top.items()]}
                for token, logprob, top in zip(
                    output.token_ids, output.token_logprobs, _tops(output), strict=True
                )
            ]
            logprobs = {"content": content}
        return {
            "index": output.index,
            "message": message,
            "logprobs": logprobs,
            "finish_reason": output.finish_reason,
        }

    def _text_choice(
        self, request: Request, result: Result, output: Output, offsets: TextOffsets
    ) -> Json:
        echo = ""
        if request.echo:
            prompt = request.prompt
            echo = prompt if isinstance(prompt, str) else self._decode(prompt)
            offsets.skip(len(echo))
        logprobs = None
        if request.params.logprobs is not None:
            entries = self._prompt_entries(result) if request.echo else []
            entries += self._output_entries(output, offsets)
            keys = "tokens", "token_logprobs", "top_logprobs", "text_offset"
            logprobs = {key: [entry[i] for entry in entries] for i, key in enumerate(keys)}
        return {
            "index": output.index,
            "text": echo + output.text,
            "logprobs": logprobs,
            "finish_reason": output.finish_reason,
        }

    def _prompt_entries(self, result: Result) -> list[_Entry]:
        tokens, rows = result.prompt_token_ids, result.prompt_logprobs or []
        offsets = result.prompt_offsets or character_starts(map(self._bytes, tokens))
        return [
            (self._text(token), _floored(row[token]) if row else None, self._by_text(row), offset)
            for token, row, offset in zip(tokens, rows, offsets, strict=True)
        ]

    def _output_entries(self, output: Output, offsets: TextOffsets) -> list[_Entry]:
        drawn = zip(output.token_ids, output.token_logprobs, _tops(output), strict=True)
        for token, logprob, top in drawn:
            # Unlike a chat's, these alternatives always include the token that was drawn.
            entry = self._text(token), _floored(logprob), self._by_text(top | {token: logprob})
            offsets.add(self._bytes(token), entry)
        settled = offsets.settle(output.text, last=output.finish_reason is not None)
        return [(*entry, offset) for entry, offset in settled]

    def _decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self._bytes, tokens)).decode(errors="replace")

    def _scored(self, token: int, logprob: float) -> Json:
        return {
            "token": self._text(token),
            "logprob": _floored(logprob),
            "bytes": list(self._bytes(token)),
        }

    def _by_text(self, row: Mapping[int, float] | None) -> dict[str, float] | None:
        if row is None:
            return None
        spelled: dict[str, float] = {}
        for token, logprob in sorted(row.items(), key=lambda pair: -pair[1]):
            spelled.setdefault(self._text(token), _floored(logprob))
        return spelled

    def _by_id(self, row: Mapping[int, float] | None) -> Json | None:
        if row is None:
            return None
        return {
            str(token): {"logprob": _floored(logprob), "decoded_token": self._text(token)}
            for token, logprob in row.items()
        }


def _tops(output: Output) -> list[dict[int, float]]:
    return output.top_logprobs or [{}] * len(output.token_ids)


def _floored(logprob: float) -> float:
    return logprob if logprob > LOGPROB_FLOOR else LOGPROB_FLOOR


def _spell(token: int, data: bytes) -> str:
    """Tokens that spell nothing, or part of a character, must still be told apart."""
    try:
        return data.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
