"""Sequences, cut into steps in each of the ways in which the engine may cut them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from deepinfer_core.api import Batch
from deepinfer_core.testing.kit import Cache


@dataclass(frozen=True)
class StepLayout:
    runs: list[tuple[int, int]]
    """Each sequence's row, and how many of its tokens the step runs."""
    decodes: int = 0
    padding: int = 0
    captured: bool = False


def ragged_steps(length: int) -> list[StepLayout]:
    """Bring rows 1 to 3 to `length`, 70 and 9 tokens by chunks, decodes, drafts and padding."""
    return [
        StepLayout([(1, length - 50), (3, 1)]),
        StepLayout([(3, 1), (1, 37), (2, 30)], decodes=1),
        StepLayout([(2, 33)], padding=2, captured=True),
        # At real lengths this is a large batch, for which a backend may have other tiles.
        StepLayout([(2, 1), (1, 1), (3, 1)], decodes=3, padding=length // 10),
        StepLayout([(1, 6), (3, 2), (2, 1)], decodes=3, padding=3),
        StepLayout([(1, 1)], decodes=1),
        StepLayout([(1, 5), (2, 5), (3, 4)], decodes=2),
    ]


def run_steps(
    cache: Cache,
    run: Callable[[Tensor, Batch], Tensor],
    inputs: Mapping[int, Tensor],
    steps: Sequence[StepLayout],
    *,
    captures_prompts: bool,
) -> Tensor:
    """Give `run` each step's part of the rows' inputs. Return all their outputs, row after row."""
    unread = dict(inputs)
    outputs: dict[int, list[Tensor]] = {row: [] for row in inputs}
    for step in steps:
        pieces = []
        for row, count in step.runs:
            pieces.append(unread[row][:count])
            unread[row] = unread[row][count:]
        pieces.append(pieces[0].new_full((step.padding, *pieces[0].shape[1:]), torch.nan))

        if not step.captured:
            batch = cache.batch(step.runs, decodes=step.decodes, padding=step.padding)
        elif captures_prompts:
            batch = cache.batch(step.runs, decodes=len(step.runs), padding=step.padding)
            batch = replace(batch, unlisted_prompts=True)
        else:
            batch = cache.batch(step.runs)
            pieces.pop()
        out = run(torch.cat(pieces), batch).flatten(1)
        for (row, _), piece in zip(step.runs, out.split([len(p) for p in pieces]), strict=False):
            outputs[row].append(piece)
    return torch.cat([piece for pieces in outputs.values() for piece in pieces])
