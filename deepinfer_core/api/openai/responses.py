"""From a result to an OpenAI response body."""

from __future__ import annotations

import codecs
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from deepinfer_core.api import Output, Result
from deepinfer_core.api.openai.requests import Request

LOGPROB_FLOOR = -9999.0
"""JSON has no infinity. OpenAI writes this value for a token that is all but impossible."""

Json = dict[str, Any]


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
        prompt_tokens = len(result.prompt_token_ids)
        output_tokens = sum(len(output.token_ids) for output in outputs)
        body = {
            "id": f"chatcmpl-{name}" if chat else f"cmpl-{name}",
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": self._model,
            "choices": choices,
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": output_tokens,
                "total_tokens": prompt_tokens + output_tokens,
                "prompt_tokens_details": {"cached_tokens": result.num_cached_tokens},
            },
            "seed": result.seed,
        }
        about_prompt: Json = {}
        if request.token_ids:
            about_prompt["prompt_token_ids"] = result.prompt_token_ids
        if result.prompt_logprobs is not None and not _echoes_logprobs(request):
            about_prompt["prompt_logprobs"] = [self._by_id(row) for row in result.prompt_logprobs]
        # As in vLLM: a chat has one prompt, while in the older API each choice has its own.
        for holder in [body] if chat else choices:
            holder.update(about_prompt)
        return body

    def choice(self, request: Request, result: Result, output: Output) -> Json:
        """Return one of a body's `choices`. Only an echo needs more of `result` than `output`."""
        write = self._text_choice if request.messages is None else self._chat_choice
        choice = write(request, result, output)
        return choice | {"token_ids": output.token_ids} if request.token_ids else choice

    def _chat_choice(self, request: Request, result: Result, output: Output) -> Json:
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

    def _text_choice(self, request: Request, result: Result, output: Output) -> Json:
        text = output.text
        if request.echo:
            prompt = request.prompt
            if not isinstance(prompt, str):
                prompt = b"".join(map(self._bytes, prompt)).decode(errors="replace")
            text = prompt + text
        scored = request.params.logprobs is not None
        return {
            "index": output.index,
            "text": text,
            "logprobs": self._text_logprobs(request, result, output, text) if scored else None,
            "finish_reason": output.finish_reason,
        }

    def _text_logprobs(self, request: Request, result: Result, output: Output, text: str) -> Json:
        tokens = output.token_ids
        logprobs: list[float | None] = [*map(_floored, output.token_logprobs)]
        # Unlike a chat's, these alternatives always include the token that was drawn.
        drawn = zip(tokens, output.token_logprobs, _tops(output), strict=True)
        tops = [self._by_text(top | {token: logprob}) for token, logprob, top in drawn]
        start = len(text) - len(output.text)
        offsets = self._offsets(tokens, start, len(text))
        if request.echo:
            prompt, rows = result.prompt_token_ids, result.prompt_logprobs or []
            pairs = zip(prompt, rows, strict=True)
            tokens = prompt + tokens
            logprobs[:0] = [_floored(row[token]) if row else None for token, row in pairs]
            tops[:0] = map(self._by_text, rows)
            # The tokenizer may have put a start token before the text; it takes up none of it.
            spelled = len(b"".join(map(self._bytes, prompt)).decode(errors="replace"))
            offsets[:0] = self._offsets(prompt, min(0, start - spelled), start)
        return {
            "tokens": [*map(self._text, tokens)],
            "token_logprobs": logprobs,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _offsets(self, tokens: Sequence[int], start: int, end: int) -> list[int]:
        """Return the character at which each token begins, kept inside the text."""
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        offsets = []
        for token in tokens:
            offsets.append(max(0, min(start, end)))
            start += len(decode(self._bytes(token)))
        return offsets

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


def _echoes_logprobs(request: Request) -> bool:
    return request.echo and request.params.logprobs is not None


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
