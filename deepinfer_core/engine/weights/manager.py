"""Updates the weights and puts them to sleep, and knows whether they are fit to generate with."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from deepinfer_core.api import (
    Architecture,
    BuildContext,
    Drafter,
    ExpertOffload,
    Model,
    SamplingParams,
    StartupError,
)
from deepinfer_core.engine.spec_decode.drafted_model import DraftedModel
from deepinfer_core.engine.weights.sleep import SleepingTensors
from deepinfer_core.engine.weights.updater import Updater
from deepinfer_core.layers import Module
from deepinfer_core.loader.checkpoint import Checkpoint
from deepinfer_core.loader.given import named_tensors
from deepinfer_core.loader.overrides import is_cut_off


class WeightManager:
    def __init__(
        self,
        model: Model,
        drafter: Drafter | None,
        context: BuildContext,
        architecture: Architecture,
        checkpoint: Checkpoint,
        experts: ExpertOffload,
    ) -> None:
        self.asleep = False
        self.stats: Callable[[], dict[str, int]] = experts.stats
        self._reads_files = bool(experts.residency.in_files)
        self._model = model.target if isinstance(model, DraftedModel) else model
        self._drafter, self._context = drafter, context
        self._architecture, self._checkpoint = architecture, checkpoint
        self._platform = platform = context.platform
        self._sleeping = SleepingTensors(platform)
        self._sleeping_drafter = SleepingTensors(platform)
        self.unfit: str | None = None
        """Why the weights must not be used, even if they are awake."""

    def check_updatable(self) -> None:
        if not isinstance(self._model, Module):
            raise RuntimeError("only a model that is made of layers can be given new weights")
        if self._context.backends.dispatch.placed:
            raise RuntimeError("experts that eplb_interval moves cannot be given new weights")

    def load_folder(self, name: str) -> Checkpoint:
        with self._updating(final=True), self._on_device():
            try:
                checkpoint = self._checkpoint.successor(name)
                weights = checkpoint.weights(
                    self._architecture.tensors(),
                    platform=self._platform,
                    dtype=self._context.dtype,
                    dummy=False,
                    replacing=True,
                    ignores=self._architecture.ignores,
                )
                self._updater.load(weights)
            except StartupError as error:
                raise ValueError(str(error)) from None
        return checkpoint

    def load_tensors(self, source: Iterable[object], *, final: bool) -> None:
        if self._reads_files:
            raise RuntimeError(
                "some experts are read from the checkpoint's files, so new weights must come as a"
                " folder too"
            )
        # A generator, or a caller who will come back, may use one buffer for all its tensors.
        copy = not (final and isinstance(source, Collection))
        with self._updating(final=final):
            # The source is the trainer's code, which must not run in inference mode.
            for name, tensor in named_tensors(source):
                with self._on_device():
                    self._updater.add(name, tensor, copy=copy)
            if final:
                with self._on_device():
                    self._updater.finish()

    def abandon_update(self) -> None:
        self.unfit = "the last update of its weights failed, and another has to complete"
        self._updater.abandon()
        self._updater.in_place = False

    def take_stale_graphs(self) -> bool:
        """Return whether an operation that a graph may hold was replaced since the last call."""
        stale, self._updater.in_place = not self._updater.in_place, True
        return stale

    def sleep(self, level: int) -> None:
        self.asleep = True
        if level == 2:
            assert isinstance(self._model, Module)
            self._updater.abandon()
            self._updater.invalidate()
            self.unfit = "sleep(level=2) has dropped its weights, so call update_weights"
            # Unloading alone frees nothing that a backend or a library still refers to.
            self._sleeping.discard(self._model.device_tensors())
            self._model.unload()
        elif self._platform.has_own_memory:
            self._sleeping.save(self._model_tensors())
        if self._drafter and self._platform.has_own_memory:  # No update would bring these back.
            self._sleeping_drafter.save(self._drafter.device_tensors())

    def wake_up(self) -> None:
        with self._on_device():
            self._sleeping.restore()
            self._sleeping_drafter.restore()
        self.asleep = False

    def close(self) -> None:
        self.stats = self.stats().copy  # The offload holds memory of the device.
        vars(self).pop("_updater", None)
        del self._model, self._drafter, self._context, self._sleeping, self._sleeping_drafter

    @cached_property
    def _updater(self) -> Updater:
        assert isinstance(self._model, Module)
        architecture, overrides = self._architecture, self._checkpoint.overrides
        return Updater(
            self._model,
            self._context,
            architecture.tensors(),
            lambda name: architecture.ignores(name) or is_cut_off(name, overrides),
        )

    def _model_tensors(self) -> Iterator[Tensor]:
        yield from self._model.device_tensors()
        for placed in self._context.backends.dispatch.placed:
            yield from placed.experts.tensors

    @contextmanager
    def _updating(self, *, final: bool) -> Iterator[None]:
        try:
            self.unfit = "an update of its weights still awaits its last part (final=True)"
            self.wake_up()
            yield
            self._platform.synchronize()  # The trainer may now change its tensors.
        except BaseException:
            self.abandon_update()
            raise
        if final:
            self.unfit = None
            if invalid := self._updater.invalid:
                self.unfit = (
                    f"{len(invalid):,} tensors, such as {min(invalid)}, were dropped by sleep or"
                    " written by an update that failed, and update_weights has to bring them"
                )

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with self._platform.activate(), torch.inference_mode():
            yield


def require_consent(open_requests: Iterable[SamplingParams]) -> None:
    """Refuse an update that would give a request two sets of weights against its will."""
    if count := sum(not params.allow_weight_updates for params in open_requests):
        raise RuntimeError(
            f"the weights cannot change while requests are open ({count:,} here): finish or abort"
            " them, or give them allow_weight_updates=True"
        )
