"""Requests that bring the engine's mechanisms into play, each with the answer that it must get."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from deepinfer_core.api import Engine, Output, Prompt, RequestError, Result, SamplingParams

SAMPLING: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0, "frequency_penalty": 1},
    {"temperature": 1},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.3},
    {"temperature": 1.5, "min_p": 0.05, "presence_penalty": 0.7},
)
CROWD = 4


@dataclass(frozen=True)
class Case:
    name: str
    prompt: Prompt
    params: SamplingParams
    expected: Result

    @classmethod
    def answered(cls, name: str, prompt: Prompt, params: SamplingParams, engine: Engine) -> Case:
        engine.submit(prompt, params)
        while not (updates := engine.step()):
            pass
        result = updates[0].result
        assert result
        if result.error:
            raise RequestError(f"the {name} request failed: {result.error}")
        return cls(name, prompt, params, result)

    def difference(self, result: Result) -> str | None:
        """Describe the first position at which a result is not the expected one."""
        return next((f"the {self.name} request, {each}" for each in self._faults(result)), None)

    def _faults(self, result: Result) -> Iterator[str]:
        if result.error:
            yield f"which failed: {result.error}"
        aborted = any(output.finish_reason == "abort" for output in result.outputs)
        scores = zip_longest(result.prompt_logprobs or (), self.expected.prompt_logprobs or ())
        for position, (got, wanted) in enumerate(scores):
            if got != wanted and not (aborted and got is None):
                yield f"prompt token {position}: scores {got} instead of {wanted}"
        for output, expected in zip(result.outputs, self.expected.outputs, strict=True):
            for fault in _output_faults(output, expected):
                yield f"output {output.index}, {fault}"


@dataclass(frozen=True)
class Cases:
    opening: list[Case]
    """A long prompt, whose output repeats itself so that drafts stand, and then its next turn."""
    crowd: list[Case]
    """Any two fill the smallest cache, and both then need another page."""
    others: list[Case]

    @classmethod
    def answered(cls, engine: Engine, seed: int) -> Cases:
        """Draw requests, and run each on an engine that has nothing else to do."""
        rng, context = random.Random(f"cases {seed}"), engine.settings.max_model_len
        assert context
        # Special tokens lie at the ends of a vocabulary.
        words = range(engine.architecture.vocab_size // 8, engine.architecture.vocab_size // 2)

        def text(shortest: int, longest: int = 0) -> list[int]:
            return rng.choices(words, k=rng.randint(shortest, longest or shortest))

        def case(name: str, token_ids: list[int], **given: Any) -> Case:
            usual = {"max_tokens": rng.randint(1, 10), "seed": rng.getrandbits(32), "logprobs": 2}
            fixed = {"ignore_eos": True, "allow_weight_updates": True}
            params = SamplingParams(**fixed | usual | rng.choice(SAMPLING) | given)
            return Case.answered(name, Prompt(token_ids), params, engine)

        edge = context * 3 // 4  # Of a page, which the first output crosses.
        long, few = text(edge - 12, edge), dict.fromkeys(rng.sample(words, 2), 100)
        first = case("long", long, max_tokens=20, temperature=4, top_k=2, logit_bias=few)
        next_turn = long + first.expected.outputs[0].token_ids + text(0, 9)
        opening = [first, case("next-turn", next_turn)]
        crowd = [case("half-cache", text(context // 2 - 4), max_tokens=8) for _ in range(CROWD)]
        others = [
            case("branching", long[: rng.randrange(context // 4, edge - 12)] + text(1, 20)),
            case("page-aligned", long[: context // 4 + rng.randint(-1, 1)], n=2),
            case("scored", long[: rng.randint(2, context // 3)], prompt_logprobs=1),
            case("short", text(1, 3), max_tokens=14, logprobs=None),
            case(
                "stopping", text(4, 40), max_tokens=12, min_tokens=3, stop_token_ids=words[:512:3]
            ),
        ]
        return cls(opening, crowd, others)

    def with_constraint(self, engine: Engine) -> Cases:
        like = self.others[0]
        params = like.params.model_copy(update={"max_tokens": 12, "regex": "(ab|c){3}[0-9]{2,4}"})
        constrained = Case.answered("constrained", like.prompt, params, engine)
        return replace(self, others=[*self.others, constrained])


def _output_faults(output: Output, expected: Output) -> Iterator[str]:
    """Python's floats hold float32 exactly, so equal values are equal bits."""
    for position, token_id in enumerate(output.token_ids[: len(expected.token_ids)]):
        got, wanted = output.token_logprobs[position], expected.token_logprobs[position]
        if token_id != expected.token_ids[position]:
            yield f"token {position}: id {token_id} instead of {expected.token_ids[position]}"
        if got != wanted:
            yield f"token {position}: log-probability {got!r} instead of {wanted!r}"
        if output.top_logprobs and expected.top_logprobs:
            top, wanted_top = output.top_logprobs[position], expected.top_logprobs[position]
            if top != wanted_top:
                yield f"token {position}: the likeliest are {top} instead of {wanted_top}"
    if output.finish_reason != "abort" and output != expected:
        yield f"its end: {_ending(output)} instead of {_ending(expected)}"


def _ending(output: Output) -> str:
    return f"{output.finish_reason} after {len(output.token_ids)} tokens of {output.text!r}"
