"""Decides what each step runs, within one budget of tokens and the pages of the cache."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from deepinfer_core.api import BoundedReplay, PromptChunk
from deepinfer_core.engine.pages import PagePool
from deepinfer_core.engine.prefix import Hit, PrefixCache
from deepinfer_core.engine.sequence import Prefill, SchedulerOutput, Sequence


@dataclass(frozen=True)
class Capacity:
    max_num_seqs: int
    max_num_batched_tokens: int
    """At least `max_num_seqs`, so that every running sequence can decode in every step."""
    max_model_len: int
    page_size: int
    num_pages: int
    num_snapshots: int = 0
    max_drafts: int = 0
    lookahead: int = 0
    """See `Drafter`."""
    bounded_replay: BoundedReplay | None = None

    @property
    def max_length(self) -> int:
        """The longest that a sequence can grow. Its last token takes no place in the cache."""
        return min(self.max_model_len, self.num_pages * self.page_size + 1)

    @property
    def num_rows(self) -> int:
        """Row 0 belongs to padding."""
        return 1 + self.max_num_seqs

    @property
    def snapshot_slots(self) -> range:
        return range(self.num_rows, self.num_rows + self.num_snapshots)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


class Scheduler:
    """First come, first served. When pages run out, the newest sequence gives way and recomputes.

    It plans from what has been launched, not from what has come back, so it can run a step ahead
    of the device. A row or page may be given away while a queued step still uses it: the device
    reaches the new owner's work later.

    Once it is full, prompts wait until the share `gather` of the running sequences has ended, and
    are then read together.
    """

    def __init__(self, capacity: Capacity, *, prefix_caching: bool, gather: float = 0) -> None:
        self.capacity = capacity
        self.preemptions = 0
        self.cached_tokens = 0
        # Ordered sets, so that an abort is quick however long the queue.
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self._prefix_caching = prefix_caching
        self._gather = gather
        self.reset()

    def reset(self) -> None:
        """Forget all that the device holds, and send the running sequences back to wait."""
        capacity = self.capacity
        for sequence in self.running:
            sequence.row, sequence.pages = 0, []
        self.waiting, self.running = OrderedDict(self.running) | self.waiting, {}
        self.pool = PagePool(capacity.num_pages)
        self._free_rows = list(range(capacity.max_num_seqs, 0, -1))
        self._full_at = 0  # How many were running, if the last try to admit found no room.
        self.prefixes = None
        if self._prefix_caching:
            self.prefixes = PrefixCache(
                self.pool, capacity.page_size, capacity.snapshot_slots, capacity.bounded_replay
            )

    def add(self, sequence: Sequence) -> None:
        assert len(sequence.tokens) < sequence.max_length <= self.capacity.max_length
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._release(sequence)
        else:
            self.waiting.pop(sequence, None)

    def record(self, sequence: Sequence) -> None:
        """Take note that the host has appended a step's tokens to a sequence."""
        if self.prefixes and sequence.row:
            self.prefixes.share(sequence, len(sequence.tokens) - 1)

    def take_back(self, unused: Iterable[tuple[Sequence, int]]) -> None:
        """Take note of how far short of its room for drafts each sequence of a step ended."""
        for sequence, count in unused:
            sequence.launched -= count

    def backlog(self) -> int:
        """Return how many tokens are still to be prefilled, less those whose pages are cached."""
        tokens = sum(max(0, each.prefill_end - each.launched) for each in self.running)
        for sequence in self.waiting:
            pages = self.pool.find(self.prefixes.usable_keys(sequence)) if self.prefixes else ()
            tokens += len(sequence.tokens) - len(pages) * self.capacity.page_size
        return tokens

    def schedule(self) -> SchedulerOutput:
        plan = SchedulerOutput(saves=self.prefixes.take_snapshots() if self.prefixes else [])
        preemptions = self.preemptions
        prefilling = self._schedule_decodes(plan)

        budget = self.capacity.max_num_batched_tokens - len(plan.decodes)
        for sequence in prefilling:
            if budget and sequence.row:
                budget -= self._schedule_chunk(sequence, budget, plan)
        # A preempted sequence may have a token on its way, and must not start again without it.
        while budget and self.preemptions == preemptions and (admitted := self._admit(plan)):
            budget -= self._schedule_chunk(admitted, budget, plan)
        if self.capacity.max_drafts:
            plan.rooms = [self._make_room(sequence, plan) for sequence in plan.decodes]
            plan.spare_tokens = budget
        return plan

    def _schedule_decodes(self, plan: SchedulerOutput) -> list[Sequence]:
        """Give a token to each sequence that decodes, and return those that do not yet."""
        prefilling = []
        page_size = self.capacity.page_size
        for sequence in list(self.running):
            if not sequence.row:
                break  # It was preempted, as were all after it.
            if sequence.launched < sequence.prefill_end:
                prefilling.append(sequence)
            elif sequence.launched + 1 < sequence.max_length and (
                sequence.launched < len(sequence.pages) * page_size or self._grow(sequence, plan)
            ):
                sequence.launched += 1
                plan.decodes.append(sequence)
        return prefilling

    def _make_room(self, sequence: Sequence, plan: SchedulerOutput) -> int:
        """Set positions aside for a sequence's drafts. They get only pages that nobody wanted."""
        capacity = self.capacity
        # One position is left over, so that the next step need not wait to learn what this made.
        room = min(capacity.max_drafts, sequence.max_length - sequence.launched - 2)
        reach = sequence.launched + capacity.lookahead
        missing = capacity.pages_for(reach) - len(sequence.pages)
        if room <= 0 or reach >= capacity.max_length or missing > self.pool.free:
            return 0
        for _ in range(missing):
            self._grow(sequence, plan)
        sequence.launched += room
        return room

    def _grow(self, sequence: Sequence, plan: SchedulerOutput) -> bool:
        """Add a page, preempting newer sequences for it. False if the sequence itself gave way."""
        while not self.pool.free:
            newest = next(reversed(self.running))
            # Queued before it is released, so that no interrupt can lose it in between.
            self.waiting[newest] = None
            self.waiting.move_to_end(newest, last=False)
            self._release(newest)
            self.preemptions += 1
            if newest is sequence:
                return False
        page = self.pool.take()
        plan.new_pages.append((sequence.row, len(sequence.pages), page))
        sequence.pages.append(page)
        return True

    def _admit(self, plan: SchedulerOutput) -> Sequence | None:
        """Start the oldest waiting sequence, if there is room for all the tokens that it has.

        Taking every page at once means that two half-read prompts cannot block each other.
        """
        if not self.waiting or self._is_gathering(plan):
            return None
        self._full_at = 0 if self._free_rows else len(self.running)
        if self._full_at:
            return None
        sequence = next(iter(self.waiting))
        hit = self.prefixes.find(sequence) if self.prefixes else Hit()
        if hit is None:
            return None
        pages = self.pool.acquire(self.capacity.pages_for(len(sequence.tokens)), found=hit.pages)
        if pages is None:
            self._full_at = len(self.running)
            return None

        del self.waiting[sequence]
        self.running[sequence] = None
        sequence.row = self._free_rows.pop()
        sequence.pages = pages
        sequence.shared_pages = len(hit.pages)
        sequence.arrived = {}
        cached = (len(hit.pages) + len(hit.arrived_pages)) * self.capacity.page_size
        sequence.launched = cached - len(hit.replayed)
        sequence.replayed = hit.replayed
        sequence.prefill_end = len(sequence.tokens)
        sequence.snapshot_lengths = hit.snapshot_lengths
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
            self.cached_tokens += cached

        plan.admitted.append((sequence, sequence.launched))
        plan.new_pages += [(sequence.row, index, page) for index, page in enumerate(pages)]
        if hit.snapshot_slot is not None:
            plan.restores.append((hit.snapshot_slot, sequence.row))
        if hit.arrived_snapshot is not None:
            plan.arrived_rows.append((hit.arrived_snapshot, sequence.row))
        plan.arrived_pages += zip(hit.arrived_pages, pages[len(hit.pages) :], strict=False)
        return sequence

    def _is_gathering(self, plan: SchedulerOutput) -> bool:
        group = min(int(self._full_at * self._gather), len(self.waiting))
        return group > 1 and not plan.prefills and self._full_at - len(self.running) < group

    def _schedule_chunk(self, sequence: Sequence, budget: int, plan: SchedulerOutput) -> int:
        start, scores = sequence.launched, sequence.scores_prompt
        stop = next((at for at in sequence.snapshot_lengths if at > start), sequence.prefill_end)
        sequence.launched = end = min(stop, start + budget)
        if end >= sequence.prompt_length:
            sequence.scores_prompt = False
        if self.prefixes:
            self.prefixes.share(sequence, end)
        horizon, floor = 0 if scores else stop, sequence.replayed.start
        chunk = PromptChunk(start, end - start, horizon, sequence.prompt_length, floor)
        plan.prefills.append(Prefill(sequence, chunk, end == sequence.prefill_end, scores))
        return chunk.length

    def _release(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.pool.release(sequence.pages)
        self._free_rows.append(sequence.row)
        sequence.row, sequence.pages = 0, []
