"""The points at which a model runner keeps in step with those of other ranks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from deepinfer_core.api import Batch
from deepinfer_core.engine.device.states import SequenceStates
from deepinfer_core.engine.peers import Peers
from deepinfer_core.engine.sequence import SchedulerOutput


class Coordinator:
    """This one is for a runner that needs no other. `distributed/lockstep.py` has the one for
    ranks whose passes exchange tokens, and which must all make the same calls in the same order.
    """

    peers = Peers()
    captures_prompts = True
    """False if a step that reads prompts must run eagerly."""
    held_up = False
    """Whether the present step has also waited for work that is not this rank's."""

    def most(self, *numbers: int) -> list[int]:
        """Return the largest of each number over the ranks."""
        return list(numbers)

    def begin_step(
        self,
        scheduled: SchedulerOutput,
        states: SequenceStates,
        run_padding: Callable[[], None],
        *,
        prompts: bool,
    ) -> SchedulerOutput:
        """Do what comes before a forward pass, and return the work that is left for the pass.

        `prompts` says whether any rank reads one. `run_padding` takes part in another's pass.
        """
        return scheduled

    def same_shapes(self, same: bool) -> AbstractContextManager[None]:
        """Say whether all ranks bring equally many tokens to the passes that run inside."""
        return nullcontext()

    def live_tokens(self, batch: Batch) -> AbstractContextManager[None]:
        """Say where the padding of the pass that runs inside begins."""
        return nullcontext()
