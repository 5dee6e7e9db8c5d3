"""Routed experts that are kept outside the device's memory."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from deepinfer_core.api.dispatch import Dispatch


@dataclass(frozen=True)
class Footprint:
    """The bytes of the weights that one rank loads, reckoned before any is read."""

    dense: float
    """All that belongs on the device, but for routed experts."""
    experts: float
    layer: float
    """The routed experts of the largest layer."""
    tables: float
    """What the model itself keeps on the host, such as Engram's tables."""
    skipped: float = 0
    """The part of `experts` that most of a long prompt's tokens skip."""
    local_ranks: int = 1
    """How many ranks load as much on this machine, and share its memory."""


@dataclass(frozen=True)
class Residency:
    """Where the bytes of one rank's routed experts lie."""

    resident: float
    slots: float = 0
    """The device memory that the others pass through."""
    locked: float = 0
    """In page-locked host memory."""
    in_files: float = 0
    """Read from the checkpoint whenever they are picked."""

    @property
    def streamed(self) -> float:
        return self.locked + self.in_files


class ExpertOffload:
    """Keeps some routed experts off the device. This base class keeps none off it.

    Where an expert lies must change no bit.
    """

    def __init__(self, residency: Residency) -> None:
        self.residency = residency

    def stats(self) -> dict[str, int]:
        """Count the experts that were fetched. It must not wait for the device."""
        return {"streamed_experts": 0}

    def check(self) -> None:
        """Raise `StartupError` if the machine has no room. It is called before any download."""

    def wrap(self, dispatch: Dispatch) -> Dispatch:
        """Return the backend that the model is to make its mixtures with."""
        return dispatch

    def profile_run(self) -> AbstractContextManager[None]:
        """Enclose the steps whose memory start-up measures. Their outputs are never used."""
        return nullcontext()

    def forward_pass(self) -> AbstractContextManager[None]:
        """Enclose each pass of the model. A graph's capture then holds all that this queues."""
        return nullcontext()
