"""What the studies of single NVIDIA kernels share. They run without an engine."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from deepinfer_bench.caches import decode_batch
from deepinfer_core.api import Batch, PromptChunk, SettingsError

REPLAYS = 7
# A run of fewer tokens is a decode with drafts.
MIN_PROMPT_TOKENS = 8


def use_the_gpu() -> None:
    if not torch.cuda.is_available():
        raise SettingsError("this study needs an NVIDIA GPU")
    torch.set_default_device("cuda")
    torch.manual_seed(0)


def batch_of(sequences: int, tokens: int, context: int, page_size: int) -> Batch:
    """Each sequence has its own pages, and runs its last `tokens` positions."""
    pages, start = -(-context // page_size), context - tokens
    table = torch.randperm(sequences * pages).int().view(sequences, pages)
    batch = decode_batch(torch.nn.functional.pad(table, (0, 0, 1, 0)), page_size, start, tokens)
    if tokens < MIN_PROMPT_TOKENS:
        return batch
    chunks = (PromptChunk(start, tokens, 0, context),) * sequences
    return replace(batch, num_decodes=0, num_decode_tokens=0, chunks=chunks)


def microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """Return the median time of one call, when all are replayed as a graph."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    times: list[float] = [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
    return 1e3 * statistics.median(times) / len(calls)
