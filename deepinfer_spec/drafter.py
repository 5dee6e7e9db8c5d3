"""What every drafter here shares: its guesses come with confidences, which the schedule uses."""

from __future__ import annotations

from abc import abstractmethod

import torch
from torch import Tensor

from deepinfer_core.api import Drafter, DrafterContext, Drafting, Drafts, Sampler
from deepinfer_spec.calibration import Calibration
from deepinfer_spec.schedule import ConfidenceSchedule


class ConfidentDrafter(Drafter):
    def __init__(self, context: DrafterContext, max_drafts: int, scheduled: bool) -> None:
        self.max_drafts = max_drafts
        self._calibration = Calibration(context.build.platform)
        if scheduled:
            self.policy = ConfidenceSchedule(context.build.platform, self._calibration, max_drafts)

    @abstractmethod
    def guess(self, drafting: Drafting) -> tuple[Tensor, Tensor]:
        """Return [S, max_drafts] tokens and confidences.

        A confidence is the logit of the chance that a draft is right if those before it were. It
        need only rise with that chance: calibration does the rest.
        """

    def draft(self, drafting: Drafting) -> Drafts:
        token_ids, confidences = self.guess(drafting)
        bins = self._calibration.bins(confidences)
        return Drafts(token_ids, self._calibration.chances(bins).cumprod(dim=1), notes=bins)


def log_odds(sampler: Sampler, logits: Tensor, token_ids: Tensor) -> Tensor:
    """The confidence of a drafter that has no head for it: its own belief in its token."""
    return torch.logit(sampler.score(logits, token_ids, 0).chosen.exp(), eps=1e-6)
