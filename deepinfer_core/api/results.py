"""What comes back from a request."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from deepinfer_core.api import vllm_names
from deepinfer_core.api.prompt import ToolCall


@dataclass
class Output:
    """One continuation of a prompt or, in a stream, what is new in it.

    Log-probabilities are the model's own, unless the setting `logprobs_mode` says otherwise.
    """

    index: int = 0
    """Which of the request's `n` outputs this is."""
    text: str = ""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    """Includes the end token, which `text` does not."""
    token_logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] | None = None
    """For each token, the `logprobs` likeliest in falling order. None unless asked for."""
    finish_reason: str | None = None
    """An open set: stop, length, tool_calls, abort. None while a stream goes on."""
    stop_reason: str | None = None
    """The stop string that ended it, if one did."""
    num_reasoning_tokens: int = 0
    """How many of `token_ids` are reasoning, with its tags."""
    routed_experts: Any = field(default=None, compare=False)
    """If asked for, a NumPy array [tokens, layers with experts, k] of int16, for the prompt and
    all but the last of `token_ids`. A stream has it, whole, in its last delta."""
    tool_call_deltas: tuple[ToolCall, ...] = field(default=(), compare=False)
    """Only in a stream: the calls as they are written, in the form of OpenAI's chunks. Each has an
    `index` and more of the arguments. A call's first also has its id and its name."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise vllm_names.no_attribute(self, name, vllm_names.OUTPUT)


@dataclass
class Result:
    prompt_token_ids: list[int] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    prompt_logprobs: list[dict[int, float] | None] | None = None
    """For each prompt token but the first: itself and the likeliest. None unless asked for."""
    num_cached_tokens: int = 0
    seed: int | None = None
    error: str | None = None
    """Why the request was refused. It then has no outputs."""
    prompt_offsets: list[int] | None = None
    """`Prompt.offsets`."""
    prompt: str | None = field(default=None, compare=False)
    """The text that `LLM.generate` was given, if it was given text."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise vllm_names.no_attribute(self, name, vllm_names.RESULT)


@dataclass(frozen=True)
class Update:
    """News of one request from one step."""

    request_id: int
    delta: Output | None = None
    """What is new in one output. Only streamed requests get these."""
    result: Result | None = None
    """Set in the request's last update."""
