"""The engine: requests go in, steps run, updates come out."""

from __future__ import annotations

import itertools
import os
import secrets
from collections import Counter, abc

import torch

from deepinfer_core.api import (
    Architecture,
    CacheStore,
    Entries,
    Output,
    Platform,
    Prompt,
    SamplingNeeds,
    SamplingParams,
    Settings,
    Update,
)
from deepinfer_core.api.engine import NewWeights
from deepinfer_core.engine.input_processor import InputProcessor
from deepinfer_core.engine.kv_transfer.connector import KVConnector
from deepinfer_core.engine.kv_transfer.identity import Identity
from deepinfer_core.engine.model_runner import ModelRunner, ModelRunnerOutput
from deepinfer_core.engine.request import Generation, RequestState
from deepinfer_core.engine.scheduler import Scheduler
from deepinfer_core.engine.sequence import Sampling, Sequence, token_array
from deepinfer_core.engine.structured_output.constraints import Constraints
from deepinfer_core.engine.weights.manager import WeightManager, require_consent
from deepinfer_core.loader.checkpoint import Checkpoint

COUNTERS = (
    "steps",
    "prompt_tokens",
    "generated_tokens",
    "drafted_tokens",
    "accepted_tokens",
    "rebalances",
)
# Where a step that reads a prompt cannot be a graph, a full engine that replaced each sequence as
# it ended would have few graphs. Waiting for this share of them costs under 2% of its places.
GATHER_WITH_GRAPHS = 1 / 32


class LocalEngine:
    """Implements `api.Engine` in this process."""

    def __init__(
        self,
        settings: Settings,
        platform: Platform,
        architecture: Architecture,
        input_processor: InputProcessor,
        runner: ModelRunner,
        weights: WeightManager,
        constraints: Constraints,
        identity: Identity,
        store: CacheStore | None,
    ) -> None:
        self.settings = settings
        self.platform = platform
        self.architecture = architecture
        self.input_processor = input_processor
        self.prompt_encoder = encoder = input_processor.encoder
        self.encode, self.encode_chat = encoder.encode, encoder.encode_chat
        self._runner, self.weights = runner, weights
        self._constraints = constraints
        capacity = input_processor.capacity
        gathers = runner.graphs.enabled and not (runner.captures_prompts or capacity.max_graph_seqs)
        self._scheduler = Scheduler(
            capacity,
            prefix_caching=settings.enable_prefix_caching,
            gather=GATHER_WITH_GRAPHS if gathers else 0,
        )
        self._connector = KVConnector(identity, store, platform, self._scheduler, runner)
        self._ids = itertools.count()
        self._requests: dict[int, RequestState] = {}
        self._generations: dict[Sequence, Generation] = {}
        self._in_flight: abc.Callable[[], ModelRunnerOutput] | None = None
        self._recording: RequestState | None = None
        self._updates: list[Update] = []
        self._counts = Counter(dict.fromkeys(COUNTERS, 0))
        self._closed = self._runner_sleeps = False
        self.graph_drops = 0
        """How often an update has replaced an operation that graphs may have held."""

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._updates)

    @property
    def is_sleeping(self) -> bool:
        return self._runner_sleeps or self.weights.asleep

    @property
    def has_chat_format(self) -> bool:
        return self.prompt_encoder.chat_format is not None

    @property
    def model_identity(self) -> dict[str, str]:
        return self._connector.identity.model.parts()

    @property
    def state_identity(self) -> str:
        return self._connector.identity.digest

    def token_bytes(self, token_id: int) -> bytes:
        tokenizer = self.prompt_encoder.tokenizer
        return tokenizer.token_bytes(token_id) if tokenizer else b""

    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        stream: bool = False,
        resume: abc.Sequence[Output] = (),
        entries: Entries | None = None,
        owner: str | None = None,
    ) -> int:
        self.check_ready()
        self.input_processor.check(prompt, params, resume)
        request = RequestState(
            next(self._ids),
            prompt,
            params,
            self.input_processor,
            stream=stream,
            resume=resume,
            entries=entries,
            owner=owner,
        )
        try:
            self._requests[request.id] = request
            self._generations.update((each.sequence, each) for each in request.generations)
            self._constraints.limit_thinking(request)
            if request.constrained:
                self._constraints.compile(request)
            else:
                self._queue(request)
        except BaseException:
            self._drop(request)
            raise
        self._counts["prompt_tokens"] += len(prompt.token_ids)
        return request.id

    def abort(self, request_id: int) -> None:
        if request := self._requests.get(request_id):
            for generation in request.generations:
                if generation.sequence in self._generations:
                    self._finish(generation, "abort")

    def export_state(
        self, prompt: Prompt, outputs: abc.Sequence[Output] = ()
    ) -> abc.Callable[[], Entries]:
        if self._runner_sleeps:
            return dict
        idle = Sampling(SamplingParams(), 0, frozenset(), SamplingNeeds())
        start = token_array(prompt.token_ids)
        texts = [start + token_array(output.token_ids) for output in outputs or [Output()]]
        sequences = [
            Sequence(text, len(text), len(text), idle, prompt.media, cache_salt=prompt.cache_salt)
            for text in texts
        ]
        with self.platform.activate(), torch.inference_mode():
            return self._connector.export(sequences)

    def export_media(self, prompt: Prompt) -> abc.Callable[[], Entries]:
        self.check_ready()
        with self.platform.activate(), torch.inference_mode():
            return self._connector.export_media(prompt.media)

    def step(self) -> list[Update]:
        if self._requests:
            self.check_ready()
        try:
            if not self._why_not_ready():  # Otherwise only the aborts are left to report.
                with self.platform.activate(), torch.inference_mode():
                    self._step()
        except BaseException:
            self._start_over()
            raise
        updates, self._updates = self._updates, []
        return updates

    def reset_prefix_cache(self) -> None:
        self._start_over()

    def update_weights(
        self, source: NewWeights, *, final: bool = True, version: str | None = None
    ) -> None:
        """Ranks give one `version`, which stands for a trainer's tensors in the identity."""
        self.check_updatable(request.params for request in self._requests.values())
        version = version or secrets.token_hex()
        self._forget_old_weights(version)
        try:
            if isinstance(source, str | os.PathLike):
                self._forget_old_weights(self.weights.load_folder(os.fspath(source)))
            else:
                self.weights.load_tensors(source, final=final)
        finally:
            if self.weights.take_stale_graphs():
                self.drop_graphs()

    def drop_graphs(self) -> None:
        self._runner.graphs.clear()
        self.graph_drops += 1

    def sleep(self, level: int = 1) -> None:
        self.check_can_sleep(level)
        self._runner_sleeps = True
        self._start_over()
        with self.platform.activate(), torch.inference_mode():
            self._runner.sleep()
            self.weights.sleep(level)
            self.platform.release_memory()

    def wake_up(self, tags: abc.Collection[str] | None = None) -> None:
        self._check_open()
        if unknown := set(tags or ()) - {"weights", "kv_cache"}:
            raise ValueError(f"the tags are 'weights' and 'kv_cache', not {min(unknown)!r}")
        if not tags or "weights" in tags:
            self.weights.wake_up()
        if self._runner_sleeps and (not tags or "kv_cache" in tags):
            with self.platform.activate(), torch.inference_mode():
                self._runner.wake_up()
            self._runner_sleeps = False

    def check_updatable(self, open_requests: abc.Iterable[SamplingParams]) -> None:
        self._check_open()
        self.weights.check_updatable()
        require_consent(open_requests)

    def check_can_sleep(self, level: int) -> None:
        self._check_open()
        if level not in (1, 2):
            raise ValueError(f"level must be 1 or 2, not {level!r}")
        if level == 2:
            self.weights.check_updatable()

    def check_ready(self) -> None:
        if cause := self._why_not_ready():
            raise RuntimeError(cause)

    def check_health(self) -> None:
        """It has no other process to lose."""

    def stats(self) -> dict[str, int]:
        scheduler, graphs = self._scheduler, self._runner.graphs
        return {
            **self._counts,
            **self._connector.counts,
            **self.weights.stats(),
            **scheduler.cache_counts,
            "preemptions": scheduler.preemptions,
            "cached_tokens": scheduler.cached_tokens,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "queued_tokens": scheduler.backlog(),
            "free_pages": scheduler.kv_cache.pool.free,
            "total_pages": scheduler.kv_cache.pool.size,
            "graph_replays": graphs.replays,
            "graph_misses": graphs.misses,
        }

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for request_id in list(self._requests):
            self.abort(request_id)
        self._in_flight = None
        self._constraints.close()
        self._connector.close()
        with self.platform.activate():  # A backend's destructor may launch work.
            self._runner.close()
            self.weights.close()
        self.platform.close()

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the engine is closed")

    def _why_not_ready(self) -> str | None:
        if self._closed:
            return "the engine is closed"
        if self.is_sleeping:
            return "the engine is asleep: call wake_up"
        return self.weights.unfit and f"the engine cannot generate: {self.weights.unfit}"

    def _forget_old_weights(self, new: Checkpoint | str) -> None:
        """Drop all that was computed with them. Open requests will be recomputed."""
        self._start_over()
        self._runner.media.clear()
        for sequence, generation in self._generations.items():
            sequence.media = generation.request.prompt.media  # Without vectors that were loaded.
        self._connector.rename(self._connector.identity.with_weights(new))

    def _step(self) -> None:
        idle = not (self._scheduler.running or self._scheduler.waiting)
        for request, error in self._constraints.compiled(idle=idle):
            if error is None:
                self._queue(request)
            else:
                self._refuse(request, error)
        self._connector.load()

        # The device starts on this step as soon as it ends the last one. Meanwhile the host
        # records the last step's tokens, which the masks for this step's draw depend on.
        scheduled = self._scheduler.schedule()
        step = self._runner.execute_model(scheduled)
        self._record()
        if step:
            self._counts["steps"] += 1
            masks = None
            if self._constraints.active:
                masks = self._constraints.masks(scheduled.drawing, step.drafts())
            self._in_flight = self._runner.sample_tokens(step, masks)
            if not self.settings.async_scheduling:
                self._record()
        self._connector.save(scheduled)

    def _record(self) -> None:
        wait, self._in_flight = self._in_flight, None
        if wait is None:
            return
        output = wait()
        if verdict := output.verdict:
            self._scheduler.take_back(verdict.unused)
            self._counts["drafted_tokens"] += verdict.drafted
            self._counts["accepted_tokens"] += verdict.accepted
        for sequence, start, scores in output.prompt_logprobs:
            generation = self._generations.get(sequence)
            if generation and generation.request.prompt_logprobs:
                generation.request.prompt_logprobs[start : start + len(scores)] = scores
        for sequence, start, routes in output.prompt_routes:
            if (generation := self._generations.get(sequence)) and generation.request.routes:
                generation.request.routes.add_prompt(start, routes)
        for sequence, routes in output.routes.items():
            if (generation := self._generations.get(sequence)) and generation.request.routes:
                generation.request.routes.add(generation.output, routes)

        recorded, constrained = 0, self._constraints.active
        for sequence, token_id, logprob, top in self._constraints.following(output.tokens):
            generation = self._generations.get(sequence)
            if generation is None:
                continue  # It ended while this step was on its way, or earlier in the step.
            self._recording = generation.request
            if constrained and not self._constraints.advance(sequence, token_id):
                self._refuse(generation.request, self._constraints.failure(sequence))
                continue
            recorded += 1
            finish_reason = generation.add(token_id, logprob, top)
            self._scheduler.record(sequence)
            if finish_reason:
                self._finish(generation, finish_reason)
            elif generation.request.stream:
                self._updates.append(Update(generation.request.id, generation.flush(None)))
        self._recording = None
        self._counts["generated_tokens"] += recorded

    def _queue(self, request: RequestState) -> None:
        generations = request.generations  # The request may end while it catches up.
        for output in request.resume:
            self._catch_up(generations[output.index], output)
        for generation in generations:
            if generation.sequence in self._generations:
                self._scheduler.add(generation.sequence)
                self._connector.expect(generation.sequence, request.entries)
        request.entries = None

    def _catch_up(self, generation: Generation, earlier: Output) -> None:
        """Take tokens that another engine drew, and whose text has been reported from there."""
        tops = earlier.top_logprobs or itertools.repeat(None)
        for token in zip(earlier.token_ids, earlier.token_logprobs, tops, strict=False):
            if generation.sequence not in self._generations:
                break
            if not self._constraints.advance(generation.sequence, token[0]):
                self._refuse(generation.request, "a resumed output breaks the constraint")
            elif finish_reason := generation.add(*token):
                self._finish(generation, finish_reason, reported=True)
            elif generation.request.stream:
                generation.flush(None)

    def _finish(
        self, generation: Generation, finish_reason: str, *, reported: bool = False
    ) -> None:
        request = generation.request
        self._retire(generation)
        delta = generation.flush(finish_reason)
        if request.stream and not reported:
            self._updates.append(Update(request.id, delta))
        request.unfinished -= 1
        if not request.unfinished:
            last = Update(request.id, result=request.result())
            self._forget(request)
            self._updates.append(last)

    def _refuse(self, request: RequestState, error: str) -> None:
        self._drop(request)
        self._updates.append(Update(request.id, result=request.refusal(error)))

    def _drop(self, request: RequestState) -> None:
        for generation in request.generations:
            self._retire(generation)
        self._forget(request)

    def _forget(self, request: RequestState) -> None:
        self._requests.pop(request.id, None)
        request.generations = []  # Their cycle would hold its tokens until a full collection.

    def _retire(self, generation: Generation) -> None:
        self._generations.pop(generation.sequence, None)
        self._connector.forget(generation.sequence)
        self._scheduler.remove(generation.sequence)
        self._constraints.forget(generation.request, generation.sequence)

    def _start_over(self) -> None:
        """Empty the prefix cache, and recompute every sequence from the host's tokens.

        A step that is cut short can leave pages there that were promised and never written.
        """
        self._in_flight = None
        self._scheduler.reset()
        torn, self._recording = self._recording, None
        if torn and torn.id in self._requests:
            self._refuse(torn, "the engine was interrupted while it was adding to this output")
        for request in self._requests.values():
            if request.needs_scoring:
                request.generations[0].sequence.scores_prompt = True
