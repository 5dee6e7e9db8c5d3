"""The few habits of vLLM's scripts that are so common that `LLM` follows them."""

from __future__ import annotations

from collections.abc import ItemsView, Mapping, ValuesView
from typing import TYPE_CHECKING, Any, TypeVar

from deepinfer_core.api import Result, Settings, vllm_names

T = TypeVar("T")


class Logprob(float):
    """A value of `prompt_logprobs`, which those scripts read as `value.logprob`."""

    __slots__ = ()

    @property
    def logprob(self) -> float:
        return float(self)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise vllm_names.no_attribute(self, name, vllm_names.LOGPROB)


class Logprobs(dict[int, float]):
    """It makes each `Logprob` as it is read. Kept ones would set the garbage collector to work."""

    __slots__ = ()

    def __getitem__(self, token_id: int) -> Logprob:
        return Logprob(super().__getitem__(token_id))

    if not TYPE_CHECKING:
        get = Mapping.get

        def values(self) -> ValuesView[Logprob]:
            return ValuesView(self)

        def items(self) -> ItemsView[int, Logprob]:
            return ItemsView(self)


def our_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the arguments that ask for nothing here."""
    idle = vllm_names.WITHOUT_EFFECT
    return {
        key: value
        for key, value in given.items()
        if key in Settings.model_fields or value not in idle.get(key, ())
    }


def one_of(ours: T | None, others: dict[str, Any], theirs: str) -> T | None:
    """Take vLLM's spelling of an argument out of `others`, if it is there."""
    if ours is not None and theirs in others:
        raise TypeError(f"{theirs} repeats an argument that is given already")
    given: T | None = others.pop(theirs, ours)
    return given


def refuse(others: Mapping[str, Any], kind: str = "keyword argument") -> None:
    for name, value in others.items():
        if value is not None or name not in vllm_names.CALLS:
            problem = vllm_names.advice(name, vllm_names.CALLS)
            raise TypeError(problem or f"unexpected {kind} {name!r}")


def plain_prompt(prompt: Any) -> Any:
    """Unwrap `{"prompt": text}` and `{"prompt_token_ids": ids}`."""
    if not isinstance(prompt, Mapping):
        return prompt
    rest = dict(prompt)
    text, token_ids = rest.pop("prompt", None), rest.pop("prompt_token_ids", None)
    if "role" in rest:
        raise TypeError("messages go to llm.chat; a prompt must be text or a list of token ids")
    refuse(rest, "key in a prompt,")
    return text if token_ids is None else token_ids


def complete(result: Result, prompt: object) -> Result:
    result.prompt = prompt if isinstance(prompt, str) else None
    if listed := result.prompt_logprobs:
        result.prompt_logprobs = [scores and Logprobs(scores) for scores in listed]
    return result
