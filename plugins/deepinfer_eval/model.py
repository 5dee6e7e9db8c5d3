"""The model that lm-eval drives. Importing this registers it under the name `deepinfer`."""

from __future__ import annotations

import hashlib
import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from deepinfer_core import LLM
from deepinfer_core.api import Message, RequestError, Result, SamplingParams, SettingsError
from deepinfer_eval.generation import Generation
from deepinfer_eval.scoring import Continuation

# The results of so many requests are held at a time, and reach lm-eval's cache together.
REQUESTS_AT_ONCE = 1 << 15
# lm-eval passes these to every model. The engine sizes its own batches.
BATCH_ARGUMENTS = ("batch_size", "max_batch_size")
ACCELERATORS = {"cpu": "cpu", "cuda": "nvidia", "cuda:0": "nvidia", "npu": "ascend"}

log = logging.getLogger("deepinfer")


@register_model("deepinfer")
class DeepinferLM(TemplateLM):  # type: ignore[misc]
    """`pretrained` is a model's name or folder, or an `LLM`. `settings` are those of `LLM`.

    The other arguments mean what they do for lm-eval's transformers backend.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | LLM,
        *,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        think_end_token: str | None = None,
        device: str | None = None,
        seed: int = 1234,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.llm = _engine(pretrained, device, settings)
        self.tokenizer = self.llm.get_tokenizer()
        self.max_length = self._context_length(max_length)
        self._add_bos_token, self._prefix_token_id = add_bos_token, prefix_token_id
        self._template_options = dict(chat_template_args or {})
        self._think_end_token = think_end_token
        # A task that repeats a prompt wants several samples of it.
        self._seeds = itertools.count(seed)

    @property
    def eot_token_id(self) -> int | None:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """What a text without a context is scored after."""
        for token_id in (self._prefix_token_id, self.tokenizer.bos_token_id, self.eot_token_id):
            if token_id is not None:
                return token_id
        raise RequestError("the tokenizer names no first or last token; give prefix_token_id")

    @property
    def tokenizer_name(self) -> str:
        """lm-eval keeps prompts that have been through a chat template under this name."""
        settings = self.llm.engine.settings
        example = self.apply_chat_template([{"role": "user", "content": "?"}])
        digest = hashlib.sha256(repr((settings.chat_template, example)).encode()).hexdigest()
        return f"{(settings.tokenizer or settings.model).replace('/', '__')}-{digest[:16]}"

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            # A chat template writes the first token itself.
            has_first = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = not has_first and self._add_bos_token is not False
        token_ids = self.tokenizer.encode(string, add_special_tokens)
        first = self.tokenizer.bos_token_id
        wants_first = add_special_tokens and self._add_bos_token
        if wants_first and first is not None and first not in token_ids[:1]:
            return [first, *token_ids]
        return token_ids

    def apply_chat_template(
        self, chat_history: Sequence[Message], add_generation_prompt: bool = True
    ) -> str:
        last_turn: dict[str, Any] = (
            {} if add_generation_prompt else {"continue_final_message": True}
        )
        text: str = self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **last_turn,
            **self._template_options,
        )
        return text

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            if tokens := self.tok_encode(request.args[0]):
                for window in get_rolling_token_windows(
                    tokens, self.prefix_token_id, self.max_length, context_len=1
                ):
                    owners.append(index)
                    context, continuation = make_disjoint_window(window)
                    windows.append((None, context, continuation))

        totals = [0.0] * len(requests)
        scores = self._loglikelihood_tokens(windows, disable_tqdm)
        for index, (logprob, _) in zip(owners, scores, strict=True):
            totals[index] += logprob
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        generations = [
            Generation.of(request.args[1], next(self._seeds), self._think_end_token)
            for request in requests
        ]
        whole = [self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests]
        prompts = [
            tokens[-generation.room_for_prompt(self.max_length) :]
            for tokens, generation in zip(whole, generations, strict=True)
        ]
        self._report_cuts(sum(map(list.__ne__, whole, prompts)), len(requests))

        texts = []
        results = self._run(prompts, [each.params for each in generations], disable_tqdm)
        for request, generation, result in zip(requests, generations, results, strict=True):
            text = self.tokenizer.decode(result.outputs[0].token_ids, skip_special_tokens=True)
            texts.append(generation.answer(text))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def get_model_info(self) -> dict[str, Any]:
        """lm-eval adds this to the `config` of its results."""
        engine = self.llm.engine
        return {
            "model": "deepinfer",
            "model_dtype": engine.settings.dtype,
            "model_identity": engine.model_identity,
            "settings": engine.settings.model_dump(mode="json", exclude={"plugins"}),
        }

    def close(self) -> None:
        self.llm.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _loglikelihood_tokens(
        self,
        requests: Sequence[tuple[tuple[str, str] | None, list[int], list[int]]],
        disable_tqdm: bool = False,
    ) -> list[tuple[float, bool]]:
        if (mode := self.llm.engine.settings.logprobs_mode) != "raw_logprobs":
            raise SettingsError(f"a log-likelihood needs logprobs_mode raw_logprobs, not {mode}")
        continuations = [
            Continuation(context or [self.prefix_token_id], tokens, self.max_length)
            for _, context, tokens in requests
        ]
        self._report_cuts(sum(each.is_cut for each in continuations), len(requests))
        scored = [each for each in continuations if each.tokens]
        prompts, params = [each.prompt for each in scored], [each.params for each in scored]
        results = self._run(prompts, params, disable_tqdm)

        scores = []
        for (texts, _, _), continuation in zip(requests, continuations, strict=True):
            scores.append(continuation.score(next(results)) if continuation.tokens else (0.0, True))
            if texts is not None:
                self.cache_hook.add_partial("loglikelihood", texts, scores[-1])
        return scores

    def _run(
        self, prompts: Sequence[list[int]], params: Sequence[SamplingParams], quiet: bool
    ) -> Iterator[Result]:
        for start in range(0, len(prompts), REQUESTS_AT_ONCE):
            part = slice(start, start + REQUESTS_AT_ONCE)
            for result in self.llm.generate(prompts[part], params[part], use_tqdm=not quiet):
                if result.error is not None:  # A score that leaves out a question is a wrong one.
                    raise RequestError(result.error)
                yield result

    def _context_length(self, wanted: int | None) -> int:
        settings = self.llm.engine.settings
        assert settings.max_model_len and settings.kv_cache_tokens
        most = min(settings.max_model_len, settings.kv_cache_tokens)
        if wanted is not None and not 1 < wanted <= most:
            raise SettingsError(f"max_length is {wanted:,}, and the engine takes 2 to {most:,}")
        return wanted or most

    def _report_cuts(self, count: int, total: int) -> None:
        if count:
            log.warning(
                "%d of %d prompts lose their beginning, to fit in %d tokens",
                *(count, total, self.max_length),
            )


def _engine(
    pretrained: str | os.PathLike[str] | LLM, device: str | None, settings: dict[str, Any]
) -> LLM:
    settings = {key: value for key, value in settings.items() if key not in BATCH_ARGUMENTS}
    if isinstance(pretrained, LLM):
        if settings:
            raise SettingsError(f"the LLM has been loaded, so {min(settings)} cannot be set")
        return pretrained
    if device is not None:
        if device not in ACCELERATORS:
            raise SettingsError(
                f"device is {device!r}, not one of {', '.join(ACCELERATORS)}; "
                "choose a card with CUDA_VISIBLE_DEVICES"
            )
        settings.setdefault("accelerator", ACCELERATORS[device])
    return LLM(pretrained, **settings)
