"""The request that gives the log-likelihood of some tokens after a context."""

from __future__ import annotations

from dataclasses import dataclass

from deepinfer_core.api import RequestError, Result, SamplingParams

CERTAIN = 1e30


@dataclass(frozen=True)
class Continuation:
    """Its last token is not in the prompt, but is the output: a bias forces it.

    An output's log-probability is the model's own, whatever the bias. So the model reads at most
    `max_length` tokens and scores the one after them too, as lm-eval's windows expect. The context
    is not scored, and may come from the prefix cache.
    """

    context: list[int]
    tokens: list[int]
    max_length: int

    def __post_init__(self) -> None:
        if len(self.tokens) > self.max_length:
            raise RequestError(
                f"a continuation has {len(self.tokens):,} tokens, "
                f"and the model reads {self.max_length:,} at a time"
            )

    @property
    def is_cut(self) -> bool:
        return self._uncut_length > self.max_length

    @property
    def prompt(self) -> list[int]:
        return (self.context + self.tokens[:-1])[-self.max_length :]

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(
            max_tokens=1,
            temperature=0,
            logit_bias={self.tokens[-1]: CERTAIN},
            logprobs=1,
            prompt_logprobs=1,
            prompt_logprobs_from=self._start,
        )

    def score(self, result: Result) -> tuple[float, bool]:
        """Return the log-likelihood, and whether greedy decoding gives these very tokens."""
        [output] = result.outputs
        assert result.prompt_logprobs and output.top_logprobs
        last = output.top_logprobs[0] | {self.tokens[-1]: output.token_logprobs[0]}
        total, greedy = 0.0, True
        for token, row in zip(
            self.tokens, [*result.prompt_logprobs[self._start :], last], strict=True
        ):
            assert row is not None
            total += row[token]
            greedy &= len(row) == 1  # A row has the token itself, and the likeliest.
        return total, greedy

    @property
    def _uncut_length(self) -> int:
        return len(self.context) + len(self.tokens) - 1

    @property
    def _start(self) -> int:
        """The position of the first of `tokens`."""
        return min(self._uncut_length, self.max_length) - len(self.tokens) + 1
