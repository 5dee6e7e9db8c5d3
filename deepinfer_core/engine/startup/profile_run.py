"""Measures the scratch memory of the largest steps, by running them on made-up prompts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from deepinfer_core.api import DraftPolicy, Platform, SamplingNeeds, SamplingParams, StartupError
from deepinfer_core.engine.capacity import Capacity
from deepinfer_core.engine.model_runner import ModelRunner
from deepinfer_core.engine.scheduler import Scheduler
from deepinfer_core.engine.sequence import Sampling, Sequence, token_array

# The measured steps have short contexts. At long ones a backend may take this much more, to score
# each token against earlier positions.
CONTEXT_SCRATCH_BYTES = 512 << 20
# Every stage that holds a further copy of the logits is on.
COSTLIEST_SAMPLING = Sampling(
    SamplingParams(logprobs=1, prompt_logprobs=1),
    stream=0,
    end_tokens=frozenset(),
    needs=SamplingNeeds(penalties=True, truncation=True, noise=True),
)


def step_bytes(
    platform: Platform, capacity: Capacity, make_runner: Callable[[Capacity], ModelRunner]
) -> int:
    """Return the most scratch memory that one step takes."""
    tokens = capacity.max_num_batched_tokens
    try:
        measured = _largest_steps(platform, capacity, make_runner)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"beside the weights there is no room for a step of {tokens:,} tokens and "
            f"{capacity.max_num_seqs:,} sequences; lower max_num_batched_tokens or max_num_seqs"
        ) from None
    return measured + min(4 * tokens * capacity.max_model_len, CONTEXT_SCRATCH_BYTES)


def _largest_steps(
    platform: Platform, capacity: Capacity, make_runner: Callable[[Capacity], ModelRunner]
) -> int:
    """Run real steps with all the tokens and sequences that they may have, and return the peak."""
    seqs = capacity.max_num_seqs
    # A drafter adds a second step, in which every sequence has room for all its drafts.
    output = 3 + capacity.lookahead if capacity.max_drafts else 1
    shares = ((capacity.max_num_batched_tokens + index) // seqs for index in range(seqs))
    lengths = [max(1, min(share, capacity.max_model_len - output)) for share in shares]
    total = min(max(lengths) + output, capacity.max_model_len)
    trial = replace(
        capacity,
        max_model_len=total,
        num_pages=seqs * capacity.num_tables * capacity.pages_for(total - 1),
        num_snapshots=0,
    )
    scheduler, runner = Scheduler(trial, prefix_caching=False), make_runner(trial)
    # Equal tokens all pick the same experts, the worst case for an exchange between ranks.
    for length in lengths:
        prompt, end = token_array([0] * length), min(length + output, total)
        scheduler.add(Sequence(prompt, length, end, COSTLIEST_SAMPLING, scores_prompt=True))
    if runner.speculator:
        runner.speculator.policy = DraftPolicy()

    def steps() -> None:
        for _ in range(2):
            if step := runner.execute_model(scheduler.schedule()):
                runner.sample_tokens(step, None)()

    peak = platform.peak_memory(steps)
    runner.close()
    return peak
