"""Keeps the ranks' passes in step, since each holds experts that the others need.

Before a pass the ranks agree on whether there is one, and on its graph: a captured exchange must
meet the same capture on every rank. A rank with nothing to do runs padding.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from deepinfer_core.api import Batch, Model, Platform, Sampler, SamplingNeeds
from deepinfer_core.distributed.balancer import Balancer
from deepinfer_core.distributed.parallel_state import ParallelState
from deepinfer_core.distributed.splitting import Splitter
from deepinfer_core.engine.graphs import padded_context
from deepinfer_core.engine.model_runner import Forward, Launched, ModelRunner, Sampled
from deepinfer_core.engine.scheduler import Capacity
from deepinfer_core.engine.sequence import SchedulerOutput
from deepinfer_core.engine.spec_decode.speculator import DraftedStep, DraftShape, Speculator
from deepinfer_core.engine.spec_decode.verification import Verification


class LockstepRunner(ModelRunner):
    def __init__(
        self,
        model: Model,
        sampler: Sampler,
        platform: Platform,
        capacity: Capacity,
        *,
        parallel: ParallelState,
        balancer: Balancer | None,
        splitter: Splitter | None,
        **options: Any,
    ) -> None:
        super().__init__(model, sampler, platform, capacity, **options)
        self._parallel, self._balancer, self._splitter = parallel, balancer, splitter
        self._held_up = self.captures_prompts = False
        if self.speculator:
            parts = self.speculator.drafter, sampler, platform, self.rows, self.graphs
            self.speculator = _LockstepSpeculator(parallel, *parts)

    def forward(self, plan: SchedulerOutput) -> Launched | None:
        self.rows.update(plan)
        verification = self.speculator.propose(plan) if self.speculator else Verification()
        own_key = self._graph_key(plan, verification) if plan.decodes else (0, 0, 0)
        prefills, size, tokens, context = _most(self._parallel, len(plan.prefills), *own_key)
        if not (prefills or size):
            return None
        rebalanced = self._balancer is not None and self._balancer.tick()
        self._held_up = bool(prefills or rebalanced)

        if self.graphs and not prefills:
            key = size, tokens, context
            with _same_shapes(self._parallel, True):
                forward = self.graphs.run(key, self._padded_pass(plan, verification, *key))
            launched = Launched(plan, plan.decodes, verification, forward, graph_key=key)
            return launched if plan.decodes else None
        if self._splitter and prefills:
            plan = self._splitter.run(plan, self._model, self.rows, self._budget, self._idle)
        if plan.runs_model:
            return self._run_eagerly(plan, verification)
        self._idle()
        return None

    def sample(self, launched: Launched, masks: NDArray[np.int32] | None) -> Sampled:
        sampled = super().sample(launched, masks)
        if self._held_up:
            launched.verification.finish(typical=False)
        return sampled

    def _idle(self) -> None:
        self._padded_pass(
            SchedulerOutput(), Verification(), 1, 1, padded_context(1, self._max_length)
        )()

    def _run_model(self, batch: Batch) -> Forward:
        self._parallel.devices.live_tokens = batch.query_starts[-1]
        try:
            return super()._run_model(batch)
        finally:
            self._parallel.devices.live_tokens = None


class _LockstepSpeculator(Speculator):
    """If one rank drafts, all run the drafter, whose layers may have experts too."""

    def __init__(self, parallel: ParallelState, *parts: Any) -> None:
        super().__init__(*parts)
        self._parallel = parallel

    def propose(self, plan: SchedulerOutput) -> Verification:
        self._agreed = False
        verification = super().propose(plan)
        if not self._agreed and (shape := self._agree(plan, drafts=False)):
            self._queue_drafts(SchedulerOutput(), shape)
            verification.finish(typical=False)
        if plan.runs_model:
            return verification
        # A graph that is captured now must be able to take drafts later.
        self.budget.zero_()
        return DraftedStep(self, plan, marks=[])

    def _shape(self, plan: SchedulerOutput) -> DraftShape:
        self._agreed = True
        shape = self._agree(plan, drafts=True)
        assert shape
        return shape

    def _agree(self, plan: SchedulerOutput, *, drafts: bool) -> DraftShape | None:
        # Those that do not draft count too: the step reads as many `ranks` as any rank decodes.
        own = super()._shape(plan) if plan.decodes else self._idle_shape()
        anyone, size, context, *needs = _most(
            self._parallel, drafts, own.size, own.context, *own.needs
        )
        if not anyone:
            return None
        return DraftShape(size, context, SamplingNeeds(*map(bool, needs))) if self._graphs else own

    def _idle_shape(self) -> DraftShape:
        context = padded_context(1 + self.drafter.lookahead, self.rows.history.shape[1])
        return DraftShape(1, context, SamplingNeeds())

    def _queue_drafts(self, plan: SchedulerOutput, shape: DraftShape) -> list[Tensor]:
        with _same_shapes(self._parallel, self._graphs is not None):
            return super()._queue_drafts(plan, shape)


def _most(parallel: ParallelState, *numbers: int) -> list[int]:
    return [max(column) for column in zip(*parallel.host.gather(numbers), strict=True)]


@contextmanager
def _same_shapes(parallel: ParallelState, same: bool) -> Iterator[None]:
    parallel.devices.same_shapes = same
    try:
        yield
    finally:
        parallel.devices.same_shapes = False
