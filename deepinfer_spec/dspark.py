"""DSpark from the draft stages that a checkpoint ships with, as DeepSeek-V4.1 does."""

from __future__ import annotations

from torch import Tensor

from deepinfer_core.api import Batch, DrafterContext, Drafting, Hidden
from deepinfer_spec.drafter import ConfidentDrafter


class StagesDrafter(ConfidentDrafter):
    def __init__(self, context: DrafterContext, max_drafts: int, scheduled: bool) -> None:
        super().__init__(context, max_drafts, scheduled)
        stages = context.model.draft_stages()
        assert stages is not None
        self._stages, self.taps, self.state = stages, stages.taps, stages.state

    def observe(self, batch: Batch, hidden: Hidden) -> None:
        self._stages.observe(hidden.taps, hidden.tapped or batch)

    def guess(self, drafting: Drafting) -> tuple[Tensor, Tensor]:
        return self._stages.draft(
            drafting.token_ids,
            drafting.rows,
            drafting.positions,
            drafting.state,
            count=self.max_drafts,
            choose=drafting.choose,
        )
