"""The `LLM` class: the engine, for a Python program that has its prompts at hand."""

from __future__ import annotations

import itertools
import logging
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

from deepinfer_core import from_vllm
from deepinfer_core.api import (
    Engine,
    Message,
    Output,
    Prompt,
    RequestError,
    Result,
    SamplingParams,
    Update,
    vllm_names,
)
from deepinfer_core.api.engine import NewWeights
from deepinfer_core.api.prompt import ToolChoice
from deepinfer_core.config import load_settings
from deepinfer_core.progress import progress_bar
from deepinfer_core.start import start_engine

if TYPE_CHECKING:
    from deepinfer_core.text.script_tokenizer import ScriptTokenizer

logger = logging.getLogger("deepinfer")

PromptInput = str | Sequence[int] | Mapping[str, Any]
ParamsInput = SamplingParams | Sequence[SamplingParams] | None

# Prompts that hit the prefix cache give a step little to do, so each share is larger than the last.
# If they grew faster, the host would still be submitting one when the device had run the last.
SHARE_GROWTH = 2


class LLM:
    """A loaded model. Use it from one thread at a time.

    `settings` are the keys of deepinfer.toml, and `config` is the path of such a file.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        if model is not None:
            settings["model"] = os.fspath(model)
        loaded = load_settings(config, from_vllm.our_settings(settings))
        self._engine = start_engine(loaded)
        self._streams: dict[int, deque[Update]] = {}
        self._stepping = False
        self._abandoned: list[int] = []

    @property
    def engine(self) -> Engine:
        """The engine itself, for a program that drives the steps instead of calling this class."""
        return self._engine

    def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput] | None = None,
        params: ParamsInput = None,
        *,
        use_tqdm: bool = True,
        **others: Any,
    ) -> list[Result]:
        """Continue one prompt or many, each text or token ids. Results come in their order.

        `use_tqdm` shows a progress bar, on a terminal or in a notebook. As in vLLM, `params` may be
        spelt `sampling_params`, and a prompt may be a dict with `prompt` or `prompt_token_ids`.
        """
        params = from_vllm.one_of(params, others, "sampling_params")
        from_vllm.refuse(others)
        if prompts is None or isinstance(prompts, bytes | bytearray):
            raise TypeError("a prompt must be text or a list of token ids")
        given: Any = prompts.tolist() if hasattr(prompts, "tolist") else prompts
        many: list[Any] = [given] if isinstance(given, str | Mapping) else list(given)
        if many and isinstance(many[0], Integral):
            many = [many]
        many = list(map(from_vllm.plain_prompt, many))
        return self._run(self._engine.encode, many, params, use_tqdm)

    def chat(
        self,
        conversations: Sequence[Message] | Iterable[Sequence[Message]] | None = None,
        params: ParamsInput = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
        **others: Any,
    ) -> list[Result]:
        """Reply to one conversation or many, each a list of OpenAI-style messages.

        As in vLLM, the first two arguments may be spelt `messages` and `sampling_params`.
        """
        conversations = from_vllm.one_of(conversations, others, "messages")
        params = from_vllm.one_of(params, others, "sampling_params")
        from_vllm.refuse(others)
        if conversations is None or isinstance(conversations, str | Mapping):
            raise TypeError("a conversation is a list of messages, each with a role and a content")
        many: list[Any] = list(conversations)
        if many and isinstance(many[0], Mapping):
            many = [many]
        encode = partial(
            self._engine.encode_chat,
            tools=tools,
            options=chat_template_kwargs,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
        )
        return self._run(encode, many, params, use_tqdm)

    def stream(
        self, prompt: str | Sequence[int] | Sequence[Message], params: SamplingParams | None = None
    ) -> Iterator[Output]:
        """Yield what is new in the outputs of one prompt or conversation, as it is made.

        A refused request raises `ValueError`. Closing the iterator aborts the request.
        """
        given: Any = prompt
        is_chat = isinstance(given, Sequence) and len(given) > 0 and isinstance(given[0], Mapping)
        encoded = self._engine.encode_chat(given) if is_chat else self._engine.encode(given)
        request_id = self._engine.submit(encoded, _one_each(params, 1)[0], stream=True)
        inbox = self._streams[request_id] = deque()
        try:
            while True:
                while not inbox:
                    self._step()
                update = inbox.popleft()
                if update.delta:
                    yield update.delta
                if update.result:
                    if update.result.error:
                        raise RequestError(update.result.error)
                    return
        finally:
            del self._streams[request_id]
            if self._stepping:  # The garbage collector can close a stream at any moment.
                self._abandoned.append(request_id)
            else:
                self._engine.abort(request_id)

    def get_tokenizer(self) -> ScriptTokenizer:
        """Return the model's tokenizer, with the commonest methods of transformers'."""
        # The engine has imported these by now, and `import deepinfer_core` stays quick.
        from deepinfer_core.text import Encoder
        from deepinfer_core.text.script_tokenizer import ScriptTokenizer

        encoder = self._engine.prompt_encoder
        assert isinstance(encoder, Encoder)
        return ScriptTokenizer(encoder)

    def reset_prefix_cache(self) -> bool:
        """Forget the prefixes that are cached on the device. It always succeeds, and says so."""
        self._engine.reset_prefix_cache()
        return True

    def update_weights(self, source: NewWeights, *, final: bool = True) -> None:
        """Take new weights: a checkpoint's folder, a state dict, or pairs of name and tensor.

        Tensors that are not given keep their values. With `final=False`, the next call goes on
        with the same update. Until one has completed, the engine refuses to generate.
        """
        self._engine.update_weights(source, final=final)

    def sleep(self, level: int = 1) -> None:
        """Free the device's memory. Level 1 keeps the weights on the host, and 2 drops them."""
        self._engine.sleep(level)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Take back the memory of the `weights`, of the `kv_cache`, or by default of both."""
        self._engine.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._engine.is_sleeping

    def stats(self) -> dict[str, int]:
        """Return the counters since start-up, and the present use of the cache."""
        return self._engine.stats()

    def close(self) -> None:
        """Give back the memory of the weights and the cache."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise vllm_names.no_attribute(self, name, vllm_names.LLM)

    def _run(
        self, encode: Callable[[Any], Prompt], inputs: list[Any], params: ParamsInput, bar: bool
    ) -> list[Result]:
        unsent = enumerate(zip(inputs, _one_each(params, len(inputs)), strict=True))
        results: dict[int, Result] = {}
        index_of: dict[int, int] = {}
        settings = self._engine.settings

        def submit_share(tokens: float) -> None:
            for index, (given, its_params) in itertools.islice(unsent, settings.max_num_seqs):
                try:
                    prompt = encode(given)
                    index_of[self._engine.submit(prompt, its_params)] = index
                    if (tokens := tokens - len(prompt.token_ids)) <= 0:
                        return
                except RequestError as error:
                    results[index] = from_vllm.complete(Result(error=str(error)), given)

        # A share at a time, so that the device works while the rest is tokenised. It is idle until
        # the first step, so the first share only fills that one.
        share = float((settings.max_num_batched_tokens or 1) * settings.data_parallel_size)
        try:
            with progress_bar(results, len(inputs), wanted=bar) as show_progress:
                while len(results) < len(inputs):
                    submit_share(share)
                    share *= SHARE_GROWTH
                    for update in self._step():
                        if update.result and update.request_id in index_of:
                            index = index_of.pop(update.request_id)
                            results[index] = from_vllm.complete(update.result, inputs[index])
                    show_progress()
        finally:
            for request_id in index_of:
                self._engine.abort(request_id)
        # A script that goes straight to `outputs[0]` would otherwise never learn the cause.
        if refused := sorted(index for index, result in results.items() if result.error):
            problem = "%d of %d prompts were refused, and have no outputs; at index %d: %s"
            logger.warning(
                problem, len(refused), len(inputs), refused[0], results[refused[0]].error
            )
        return [results[index] for index in range(len(inputs))]

    def _step(self) -> list[Update]:
        """Step the engine, keeping the updates of any open stream for it."""
        try:
            self._stepping = True
            updates = self._engine.step()
        finally:
            self._stepping = False
            while self._abandoned:
                self._engine.abort(self._abandoned.pop())
        for update in updates:
            if update.request_id in self._streams:
                self._streams[update.request_id].append(update)
        return updates


def _one_each(params: ParamsInput, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not all(isinstance(each, SamplingParams) for each in params):
        raise TypeError("params must be a SamplingParams, or a list with one for each prompt")
    if len(params) != count:
        raise ValueError(f"there are {len(params)} SamplingParams for {count} prompts")
    return params
