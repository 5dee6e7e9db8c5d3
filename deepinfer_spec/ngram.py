"""Drafts by quoting: what followed the last time that the sequence ended as it does now."""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_core.api import Drafting
from deepinfer_spec.drafter import ConfidentDrafter

# Matches of this length are equally good, and the latest of them is taken.
LONGEST_MATCH = 8
SEARCHED_TOKENS = 32_768
NO_TOKEN = -(2**31)
# Until calibration knows better, a match of one token is right once in six times, and each
# doubling of its length adds this much to the logit.
ONE_TOKEN_CONFIDENCE = -1.5
CONFIDENCE_PER_DOUBLING = 1.2


class NgramDrafter(ConfidentDrafter):
    captures_prompts = True

    def guess(self, drafting: Drafting) -> tuple[Tensor, Tensor]:
        span, device = min(drafting.history.shape[1], SEARCHED_TOKENS), drafting.rows.device
        # [S, age]: the newest token first. Media, and what lies before the start, are negative.
        places = drafting.positions[:, None] - torch.arange(span + LONGEST_MATCH, device=device)
        recent = drafting.history[drafting.rows[:, None], places.clamp(min=0)]
        recent.masked_fill_(places < 0, -1)
        ending = recent[:, :LONGEST_MATCH]
        ending = ending.masked_fill(ending < 0, NO_TOKEN)

        # Column d is the match that ends d + 1 tokens back.
        matching = recent[:, 1 : 1 + span] == ending[:, :1]
        lengths = matching.to(torch.uint8)
        for age in range(1, LONGEST_MATCH):
            matching &= recent[:, 1 + age : 1 + age + span] == ending[:, age, None]
            lengths += matching
        length, nearest = lengths.max(dim=1, keepdim=True)

        # A quotation that runs into the present goes on with its own drafts, and so repeats.
        slots = torch.arange(self.max_drafts, device=device)
        token_ids = recent.gather(1, nearest - slots % (nearest + 1)).long()
        # Each draft that is right makes the match one token longer.
        confidences = ONE_TOKEN_CONFIDENCE + CONFIDENCE_PER_DOUBLING * (length + slots).log2()
        return token_ids, confidences
