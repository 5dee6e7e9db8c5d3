"""Keeps the ranks' passes in step, since each holds experts that the others need.

Before a pass the ranks agree on whether there is one, and on its graph: a captured exchange must
meet the same capture on every rank. A rank with nothing to do runs padding.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from deepinfer_core.api import Batch, Model
from deepinfer_core.distributed.context_parallel import PromptSplitter
from deepinfer_core.distributed.eplb import ExpertLoadBalancer
from deepinfer_core.distributed.groups import DeviceGroup, HostGroup
from deepinfer_core.engine.device.coordinator import Coordinator
from deepinfer_core.engine.device.states import SequenceStates
from deepinfer_core.engine.sequence import SchedulerOutput


class SameSizes(Coordinator):
    """Enough for a tensor group without experts, whose ranks schedule the same steps anyway."""

    def __init__(self, host: HostGroup) -> None:
        self._host = host

    def most(self, *numbers: int) -> list[int]:
        return [max(column) for column in zip(*self._host.gather(numbers), strict=True)]


class Lockstep(SameSizes):
    # In a graph every rank would send as many tokens as the one with the longest prompt.
    captures_prompts = False

    def __init__(
        self,
        host: HostGroup,
        devices: DeviceGroup,
        model: Model,
        balancer: ExpertLoadBalancer | None,
        splitter: PromptSplitter | None,
    ) -> None:
        super().__init__(host)
        self._devices, self._model = devices, model
        self._balancer, self._splitter = balancer, splitter

    def begin_step(
        self,
        scheduled: SchedulerOutput,
        states: SequenceStates,
        run_padding: Callable[[], None],
        *,
        prompts: bool,
    ) -> SchedulerOutput:
        rebalanced = self._balancer is not None and self._balancer.tick()
        self.held_up = prompts or rebalanced
        if self._splitter and prompts:
            budget = states.capacity.max_num_batched_tokens
            return self._splitter.run(scheduled, self._model, states, budget, run_padding)
        return scheduled

    @contextmanager
    def same_shapes(self, same: bool) -> Iterator[None]:
        self._devices.same_shapes = same
        try:
            yield
        finally:
            self._devices.same_shapes = False

    @contextmanager
    def live_tokens(self, batch: Batch) -> Iterator[None]:
        self._devices.live_tokens = batch.query_starts[-1]
        try:
            yield
        finally:
            self._devices.live_tokens = None
