"""Captured graphs, made when a shape comes up, in memory that is set aside once.

All graphs take their scratch from one block, and none keeps a tensor in it: results go to buffers
outside. So every capture finds the whole block free, and the order of the shapes cannot matter.
"""

from __future__ import annotations

import logging
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from deepinfer_core.api import Platform
from deepinfer_core.engine.peers import Peers

logger = logging.getLogger("deepinfer")

Launches = Callable[[], None]

# A graph serves contexts up to a power of two, and at least this long.
MIN_CONTEXT = 1024
# Beyond this many tokens of prompts, padding costs a step more than the host's launches do.
MAX_PADDED_PROMPTS = 2048
# Each graph takes a little of the driver's memory. Of each kind of work, the latest are kept.
MAX_GRAPHS = 128
MAX_SPARE_BYTES = 256 << 20
# PyTorch's allocators keep tensors of up to this size in pages of their own.
SMALL_BYTES = 1 << 20


def padded_size(size: int) -> int:
    """Round up to one of 27 sizes as far as 1,024, and from there on by at most an eighth.

    Each size costs a job two slow steps, and products work in tiles of about these sizes anyway.
    """
    if size <= 8:
        return 1 << (size - 1).bit_length()
    octave = 1 << (size - 1).bit_length()
    step = max(8, min(octave // 4, 32 if size <= 256 else 64), octave // 16)
    return -(-size // step) * step


def padded_prompts(decode_tokens: int, prompt_tokens: int, budget: int) -> int | None:
    """Return the size of the graph for a step that reads prompts, if it should have one."""
    tokens = decode_tokens + prompt_tokens
    if prompt_tokens <= MAX_PADDED_PROMPTS:
        return min(padded_size(-(-tokens // 32) * 32), budget)
    return budget if tokens == budget else None


def padded_context(length: int, limit: int) -> int:
    return min(max(1 << (length - 1).bit_length(), MIN_CONTEXT), limit)


def spare_bytes(platform: Platform) -> int:
    """Return what captures may take beside the block, for small tensors above all."""
    return min(MAX_SPARE_BYTES, platform.memory().total // 64) if platform.supports_graphs else 0


class Graphs:
    """Work runs eagerly the first time that its shape is seen, and is captured the second time.

    The first run compiles whatever the shape needs, so start-up need not run it, and a shape that
    never recurs is never captured. Work reads and writes only tensors that outlive it.
    """

    def __init__(
        self, platform: Platform, peers: Peers, *, enabled: bool, max_seqs: int | None
    ) -> None:
        """`max_seqs` is the largest step that the block is measured for, if it is not any."""
        self._allowed, self._max_seqs, self._step_seqs = enabled, max_seqs or math.inf, 0
        self.replays = 0
        self.misses = 0
        """How often work that could have been replayed was run eagerly or captured."""
        self._platform, self._peers = platform, peers
        # Ranks replay some kinds of work together, and so must also drop the same graphs of those.
        self._kinds: dict[type, OrderedDict[Hashable, Launches | None]] = defaultdict(OrderedDict)
        self._too_large: set[Hashable] = set()
        self._block: Launches | None = None
        self._spare_bytes = self.block_bytes = 0

    @property
    def enabled(self) -> bool:
        return self._allowed and self._step_seqs <= self._max_seqs

    def begin_step(self, num_seqs: int) -> None:
        self._step_seqs = num_seqs

    def reserve(self, num_bytes: int) -> None:
        """Set aside the block, and some of the spare memory. Until then nothing is captured."""
        if not self._allowed:
            return
        self.block_bytes, self._spare_bytes = num_bytes, spare_bytes(self._platform)
        small = [SMALL_BYTES] * (self._spare_bytes // 4 // SMALL_BYTES)
        self._spare_bytes -= sum(small)

        def take(sizes: list[int]) -> None:
            device = self._platform.device
            tensors = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
            tensors[0][:1].zero_()

        take([1])  # Whatever is captured must have run before.
        # What a capture has freed stays with the graphs for as long as that graph lives.
        self._block = self._platform.capture(lambda: take([1 + num_bytes, *small]))

    def pad(self, size: int) -> int:
        return padded_size(size) if self.enabled else size

    def pad_context(self, length: int, limit: int) -> int:
        return padded_context(length, limit) if self.enabled else min(length, limit)

    def run(self, shape: Hashable, work: Launches, *, expendable: bool = False) -> None:
        """The type of `shape` names the kind of work.

        Large tensors can fragment the block until a graph outgrows it. An `expendable` one then
        runs eagerly from there on, and the others are captured again.
        """
        if not self.enabled or shape in self._too_large:
            return work()
        self._run(shape, work)
        if self._spare_bytes >= 0:
            return
        if expendable:
            self._too_large.add(shape)
            self.release()
            self._platform.release_memory()
            self.reserve(self.block_bytes)
        else:
            logger.warning("graphs need more memory than was kept for them; going on without")
            self.close()

    def clear(self) -> None:
        """Drop every graph, and keep the block for those that will take their place."""
        self._platform.synchronize()
        self._kinds.clear()

    def release(self) -> None:
        """Drop the block too, until `reserve` is called again."""
        self.clear()
        self._block = None

    def close(self) -> None:
        self.release()
        self._allowed = False

    def _run(self, shape: Hashable, work: Launches) -> None:
        graphs = self._kinds[type(shape)]
        if (graph := graphs.get(shape)) is None:
            self.misses += 1
            graph = self._capture(work) if shape in graphs and self._block else None
        (graph or work)()
        self.replays += graph is not None
        graphs[shape] = graph
        graphs.move_to_end(shape)
        if len(graphs) > MAX_GRAPHS:
            graphs.popitem(last=False)

    def _capture(self, work: Launches) -> Launches | None:
        before = self._platform.reserved_memory()
        graph: Launches | None
        try:
            graph = self._platform.capture(work)
        except torch.OutOfMemoryError:  # Nothing has run yet, so the work can still run eagerly.
            graph, self._spare_bytes = None, -1
        else:
            self._spare_bytes -= max(0, self._platform.reserved_memory() - before)
        # Graphs decide the padding, which peers must have alike.
        self._spare_bytes = min(self._peers.gather(self._spare_bytes))
        return graph


class GraphBuffer:
    """Room at a fixed address for rows whose shape and type only the first of them tell."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self.tensor: Tensor | None = None

    def write(self, rows: Tensor) -> None:
        if self.tensor is None:  # The first run of any work is eager.
            self.tensor = rows.new_zeros(self._max_rows, *rows.shape[1:])
        self.tensor[: len(rows)] = rows

    def read(self, count: int) -> Tensor:
        assert self.tensor is not None
        return self.tensor[:count]
