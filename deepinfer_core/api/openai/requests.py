"""From an OpenAI request body to a prompt and sampling parameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from deepinfer_core.api import Message, Prompt, PromptEncoder, RequestError, SamplingParams
from deepinfer_core.api.errors import nearest
from deepinfer_core.api.params import CONSTRAINT_KINDS, MAX_LOGPROBS
from deepinfer_core.api.prompt import ToolChoice
from deepinfer_core.api.record import explain

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

# A completion's choices each repeat what the response says of the prompt.
MAX_REPEATED_TOKENS = 20_000_000

_SAMPLING = frozenset(SamplingParams.model_fields)
# These are for a provider's bookkeeping and caches, and have no bearing on the answer.
_LABELS = {
    *("model", "user", "metadata", "safety_identifier", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control"),
}
# Features that we lack, with the value that asks for nothing, which clients often spell out.
_UNSUPPORTED: dict[str, Any] = {
    "audio": None,
    "best_of": 1,
    "function_call": "none",
    "functions": [],
    "modalities": ["text"],
    "moderation": None,
    "return_routed_experts": False,
    "store": False,
    "stream": False,
    "stream_options": None,
    "suffix": "",
    "verbosity": "medium",
    "web_search_options": None,
    # vllm-router adds these to every body that it passes on.
    "continue_final_message": False,
    "include_reasoning": True,
    "no_stop_trim": False,
    "return_hidden_states": False,
    "separate_reasoning": True,
    "skip_special_tokens": True,
    "stream_reasoning": True,
}
_SHARED = _SAMPLING.union(
    _LABELS,
    _UNSUPPORTED,
    ["max_completion_tokens", "top_logprobs", "response_format", "return_token_ids", "echo"],
    ["cache_salt"],
)
# These reach the chat format as if they were among `chat_template_kwargs`.
_TEMPLATE_OPTIONS = {
    "reasoning_effort": str,
    "continue_final_message": bool,
    "add_generation_prompt": bool,
}
_CHAT_ONLY = {
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"),
    *_TEMPLATE_OPTIONS,
}
_FIELDS = {CHAT: _SHARED | _CHAT_ONLY, COMPLETIONS: _SHARED | {"prompt"}}
# As lenient as `SamplingParams`: a table with gaps exports its whole numbers as 48.0.
_ADAPTERS: dict[type, TypeAdapter[Any]] = {
    kind: TypeAdapter(kind) for kind in (bool, int, str, list, dict)
}

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Request:
    """A checked body. It has either `prompt` or `messages`."""

    params: SamplingParams
    prompt: str | list[int] = ""
    messages: list[Message] | None = None
    tools: list[Mapping[str, Any]] | None = None
    template_options: Mapping[str, Any] | None = None
    echo: bool = False
    score_only: bool = False
    """Echo with `max_tokens` 0. The engine makes one token, and the response leaves it out."""
    token_ids: bool = False
    """The response includes the token ids of the prompt and of each output."""
    cache_salt: str | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @property
    def echoes_logprobs(self) -> bool:
        return self.echo and self.params.logprobs is not None

    def encode(self, encoder: PromptEncoder) -> Prompt:
        """Return the prompt, or raise `RequestError`. An engine is an encoder too."""
        if self.messages is None:
            prompt = encoder.encode(self.prompt, offsets=self.echoes_logprobs)
            self._check_repeats(len(prompt.token_ids))
        else:
            prompt = encoder.encode_chat(
                self.messages,
                tools=self.tools,
                options=self.template_options,
                tool_choice=self.tool_choice,
                parallel_tool_calls=self.parallel_tool_calls,
            )
        return prompt.salted(self.cache_salt)

    def reply_values(self, prompt_tokens: int, output_tokens: int, vocab_size: int) -> int:
        """Return how many log-probabilities a response lists, with that many in each output."""

        def listed(count: int | None) -> int:
            return 0 if count is None else vocab_size if count == -1 else min(count + 1, vocab_size)

        params = self.params
        copies = params.n if self.messages is None else 1
        about_prompt = copies * prompt_tokens * listed(params.prompt_logprobs)
        return about_prompt + params.n * output_tokens * listed(params.logprobs)

    def _check_repeats(self, prompt_tokens: int) -> None:
        """The engine bounds its own result, which holds the prompt only once."""
        n, count = self.params.n, self.params.prompt_logprobs
        if (self.echo or self.token_ids) and n * prompt_tokens > MAX_REPEATED_TOKENS:
            raise RequestError(
                f"with echo or return_token_ids, n ({n:,}) times the prompt's {prompt_tokens:,} "
                f"tokens may be at most {MAX_REPEATED_TOKENS:,}"
            )
        if n == 1 or count is None:
            return
        if count == -1 or n * prompt_tokens * (count + 1) > MAX_LOGPROBS:
            raise RequestError(
                f"each of the {n:,} choices would repeat the logprobs of the prompt's "
                f"{prompt_tokens:,} tokens, and the limit is {MAX_LOGPROBS:,} values in all; "
                "score the prompt in a request with n of 1"
            )


class RequestParser:
    """Checks bodies. What one leaves out, or sets to null, comes from the defaults given here."""

    def __init__(self, defaults: SamplingParams, *, token_ids: bool = False) -> None:
        self._defaults = defaults
        self._default_fields = defaults.model_dump(exclude_unset=True)
        self._token_ids = token_ids

    def parse(self, url: str, body: Mapping[str, Any]) -> Request:
        """Return the request, or raise `RequestError` for anything that cannot be honoured."""
        return replace(self._parse(url, body), cache_salt=_get(body, "cache_salt", str))

    def _parse(self, url: str, body: Mapping[str, Any]) -> Request:
        body = {key: value for key, value in body.items() if value is not None}
        _check_fields(url, body)
        echo = _get(body, "echo", bool) or False
        sampling = _sampling_fields(body)
        score_only = echo and sampling.get("max_tokens") == 0
        if score_only:
            sampling["max_tokens"] = 1
        params = self._params(sampling)
        token_ids = _get(body, "return_token_ids", bool)
        if token_ids is None:
            token_ids = self._token_ids
        if url == COMPLETIONS:
            if echo and params.logprobs is not None and params.prompt_logprobs is None:
                params = params.model_copy(update={"prompt_logprobs": params.logprobs})
            prompt = _prompt(body)
            return Request(params, prompt, echo=echo, score_only=score_only, token_ids=token_ids)
        if echo:
            raise RequestError("echo needs a prompt, not messages")
        if not (messages := _objects(body, "messages")):
            raise RequestError("messages is missing or empty")
        return Request(
            params,
            messages=messages,
            tools=_tools(body),
            template_options=_template_options(body),
            token_ids=token_ids,
            tool_choice=_tool_choice(body),
            parallel_tool_calls=_get(body, "parallel_tool_calls", bool) is not False,
        )

    def _params(self, fields: dict[str, Any]) -> SamplingParams:
        if not fields:
            return self._defaults
        defaults = self._default_fields
        if not fields.keys().isdisjoint(CONSTRAINT_KINDS):
            defaults = defaults | dict.fromkeys(CONSTRAINT_KINDS)
        try:
            return SamplingParams.model_validate(defaults | fields)
        except ValidationError as error:
            raise RequestError(explain(error)) from None


def _check_fields(url: str, body: Mapping[str, Any]) -> None:
    if url not in _FIELDS:
        raise RequestError(f"the url {url!r} is not supported; use {CHAT} or {COMPLETIONS}")
    for key, value in body.items():
        if key not in _FIELDS[url]:
            if key == "prompt" or key in _CHAT_ONLY:
                wanted = "messages" if url == CHAT else "prompt"
                raise RequestError(f"{key} does not go with {url}, which takes {wanted}")
            valid = _FIELDS[url].difference(_UNSUPPORTED)
            raise RequestError(f"unknown field {key[:80]!r}; {nearest(key[:80], valid)}")
        taken = url == CHAT and key in _CHAT_ONLY
        if key in _UNSUPPORTED and not taken and value != _UNSUPPORTED[key]:
            raise RequestError(f"{key} is not supported")


def _sampling_fields(body: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the body says about sampling, under the names of `SamplingParams`."""
    fields = {key: value for key, value in body.items() if key in _SAMPLING}
    limit = _get(body, "max_completion_tokens", int)
    if limit is not None and fields.setdefault("max_tokens", limit) != limit:
        raise RequestError("max_tokens and max_completion_tokens differ; give only one")
    # `logprobs` is a switch in chat bodies, and a count everywhere else.
    top = _get(body, "top_logprobs", int)
    if fields.get("logprobs") is True:
        fields["logprobs"] = top or 0
    elif top:
        raise RequestError('top_logprobs needs "logprobs": true')
    elif fields.get("logprobs") is False:
        fields["logprobs"] = None
    if (response_format := _get(body, "response_format", dict)) is not None:
        schema = _schema(response_format)
        if schema is not None and "json_schema" in fields:
            raise RequestError("give only one of response_format and json_schema")
        fields.setdefault("json_schema", schema)
    return fields


def _schema(response_format: Mapping[str, Any]) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object", "schema": dict() as schema}:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict() | bool() as schema}}:
            return schema
        case {"type": "json_schema"}:
            raise RequestError("response_format.json_schema.schema must be a JSON schema")
    raise RequestError("response_format.type must be text, json_object or json_schema")


def _prompt(body: Mapping[str, Any]) -> str | list[int]:
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise RequestError(f"prompt holds {len(prompt)} prompts; give each its own request")
        prompt = prompt[0]
    if isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
        return prompt
    raise RequestError("prompt must be text or a list of token ids")


def _tools(body: Mapping[str, Any]) -> list[Mapping[str, Any]] | None:
    tools = _objects(body, "tools")
    for tool in tools:
        match tool:
            case {"type": "function", "function": {"name": str()}}:
                pass
            case _:
                raise RequestError(
                    'each of tools is {"type": "function", "function": {"name": ...}}'
                )
    return tools or None


def _tool_choice(body: Mapping[str, Any]) -> ToolChoice:
    choice = body.get("tool_choice", "auto")
    if not isinstance(choice, str | dict):
        raise RequestError("tool_choice must be a string or an object")
    return choice


def _template_options(body: Mapping[str, Any]) -> Mapping[str, Any] | None:
    options = dict(_get(body, "chat_template_kwargs", dict) or {})
    for key, kind in _TEMPLATE_OPTIONS.items():
        # Routers spell out the defaults of the last two, which not every chat format has.
        default = {"continue_final_message": False, "add_generation_prompt": True}.get(key)
        value = _get(body, key, kind)
        if value not in (None, default) and options.setdefault(key, value) != value:
            raise RequestError(f"{key} and chat_template_kwargs.{key} differ; give only one")
    if options.get("continue_final_message") and options.get("add_generation_prompt") is False:
        del options["add_generation_prompt"]  # The first implies it.
    return options or None


def _objects(body: Mapping[str, Any], key: str) -> list[Mapping[str, Any]]:
    items = _get(body, key, list) or []
    if not all(isinstance(item, dict) for item in items):
        raise RequestError(f"{key} must be a list of objects")
    return items


def _get(body: Mapping[str, Any], key: str, kind: type[T]) -> T | None:
    value = body.get(key)
    if value is None or type(value) is kind:
        return value
    try:
        return cast(T, _ADAPTERS[kind].validate_python(value))
    except ValidationError as error:
        raise RequestError(explain(error, under=key)) from None
