"""What a request asks of the sampler."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from deepinfer_core.api import vllm_names
from deepinfer_core.api.record import Options

MAX_CHOICES = 16_384
MAX_BIASED_TOKENS = 4_096
MAX_STOP_TOKENS = 1_024
MAX_STOP_STRINGS = 1_024
MAX_STOP_LENGTH = 4_096
MAX_STOP_CHARACTERS = 65_536
# Each takes about 100 bytes of a result, and more again as JSON.
MAX_LOGPROBS = 5_000_000

CONSTRAINT_KINDS = ("regex", "json_schema", "ebnf", "choice")
_TAKE_BOOLEANS = ("ignore_eos", "json_schema", "return_routed_experts", "allow_weight_updates")


def _plain(value: Any) -> Any:
    """Unwrap NumPy's and PyTorch's values, which pydantic would round through a float."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bool):
        raise ValueError(f"{value} is not valid here: this is not a switch")
    return value


TokenId = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_plain)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Bias = Annotated[float, Field(ge=-1e30, le=1e30), BeforeValidator(_plain)]


class SamplingParams(Options):
    """How to continue a prompt. The defaults sample from the model's own distribution."""

    max_tokens: PositiveInt | None = None
    """The most tokens to generate. Default: until an end token or the context limit."""
    min_tokens: NonNegativeInt = 0
    """Neither an end token nor a stop string ends the output before this many tokens."""
    temperature: float = Field(1.0, ge=0, le=1e30)
    """Divides the logits. 0 always takes the likeliest token."""
    top_p: float = Field(1.0, ge=0, le=1)
    """Keep the fewest likeliest tokens that hold this much probability, and at least one."""
    top_k: int = Field(0, ge=-1)
    """Keep this many of the likeliest tokens. 0 or -1 keeps all."""
    min_p: float = Field(0.0, ge=0, le=1)
    """Keep tokens that are at least this many times as likely as the likeliest."""
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    """Fixes the random draws. Default: one is drawn, and returned with the result."""
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    """The number of outputs."""
    stop: tuple[StopString, ...] = Field((), max_length=MAX_STOP_STRINGS)
    """Strings that end the output. They are left out of its text."""
    stop_token_ids: tuple[TokenId, ...] = Field((), max_length=MAX_STOP_TOKENS)
    """Tokens that end the output, besides the model's own end tokens."""
    ignore_eos: bool = False
    """Go on past the model's end tokens."""
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    """Subtracted from the logit of each token that the output already holds."""
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    """Subtracted from a token's logit once for each time that the output holds it."""
    repetition_penalty: float = Field(1.0, ge=1e-6, le=1e6)
    """Divides positive and multiplies negative logits of tokens in the prompt or the output."""
    logit_bias: dict[TokenId, Bias] = Field({}, max_length=MAX_BIASED_TOKENS)
    """Added to the logits of these token ids."""
    logprobs: int | None = Field(None, ge=-1)
    """Report this many of the likeliest tokens at each output position. -1 reports all."""
    prompt_logprobs: int | None = Field(None, ge=-1)
    """Score each prompt token, and report this many of the likeliest beside it. -1 reports all."""
    prompt_logprobs_from: NonNegativeInt = 0
    """Score only the prompt's tokens from this position on. Those before it may be cached."""
    thinking_token_budget: NonNegativeInt | None = None
    """After this many tokens of a chat's reasoning, the model is made to close it and answer."""
    regex: str | None = None
    """The output matches this regular expression."""
    json_schema: dict[str, Any] | bool | str | None = None
    """The output is JSON that this schema accepts: a dict, its text, or a pydantic model."""
    ebnf: str | None = None
    """The output is a sentence of this grammar."""
    choice: tuple[str, ...] | None = None
    """The output is one of these strings."""
    return_routed_experts: bool = False
    """Report the experts that each token of the prompt and the output was routed to."""
    allow_weight_updates: bool = False
    """The weights may change while the request is open. It then goes on with the new ones."""

    @field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _accept_one_or_none(cls, value: Any) -> Any:
        if value is None:
            return ()
        return (value,) if isinstance(value, str | int) else value

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _accept_none(cls, value: Any) -> Any:
        return {} if value is None else value

    # Of the validators that run before a field's own, the last defined is the first to run.
    @field_validator("*", mode="before")
    @classmethod
    def _unwrap(cls, value: Any, info: ValidationInfo) -> Any:
        return value if info.field_name in _TAKE_BOOLEANS else _plain(value)

    @field_validator("json_schema", mode="before")
    @classmethod
    def _accept_model(cls, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, BaseModel):
            return value.model_json_schema()
        return value

    @model_validator(mode="before")
    @classmethod
    def _explain_vllm_names(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if advice := vllm_names.advice(key, vllm_names.SAMPLING):
                raise ValueError(advice)
        return values

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})"
            )
        if sum(map(len, self.stop)) > MAX_STOP_CHARACTERS:
            raise ValueError(f"stop has more than {MAX_STOP_CHARACTERS:,} characters in all")
        if self.prompt_logprobs_from and self.prompt_logprobs is None:
            raise ValueError("prompt_logprobs_from needs prompt_logprobs")
        given = [kind for kind in CONSTRAINT_KINDS if getattr(self, kind) is not None]
        if len(given) > 1:
            raise ValueError(f"give only one of {' and '.join(given)}")
        return self

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy with some changes. Unlike pydantic's own, this checks and converts them."""
        copy = super().model_copy(deep=deep)
        given = {name: getattr(copy, name) for name in copy.model_fields_set}
        return self.model_validate({**given, **(update or {})})

    def __setattr__(self, name: str, value: Any) -> None:
        raise ValueError(
            f"SamplingParams is frozen: use params.model_copy(update={{{name!r}: {value!r}}})"
        )

    @property
    def first_scored(self) -> int:
        """Where `prompt_logprobs` begin. Nothing predicts a prompt's first token."""
        return max(1, self.prompt_logprobs_from)

    @property
    def constrained(self) -> bool:
        return any(getattr(self, kind) is not None for kind in CONSTRAINT_KINDS)
