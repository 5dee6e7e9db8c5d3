"""Decides what each step runs, within one budget of tokens and the pages of the KV cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from operator import attrgetter

from deepinfer_core.api import PromptChunk
from deepinfer_core.engine.capacity import Capacity
from deepinfer_core.engine.kv_cache_manager import COUNTERS, KVCacheManager
from deepinfer_core.engine.prefix import Hit
from deepinfer_core.engine.sequence import Prefill, SchedulerOutput, Sequence
from deepinfer_core.engine.sliding_window import SlidingWindowManager
from deepinfer_core.engine.snapshots import SnapshotManager
from deepinfer_core.engine.waiting_queue import SHARES, WaitingQueue

# A stream stands still for a whole step, so beside one a step reads only so many prompt tokens.
# In a dense model, attention doubles a token's cost at about this position, and so halves them.
PACED_TOKENS, MIN_PACED_TOKENS, DOUBLING_POSITION = 4096, 1024, 16_384


class Scheduler:
    """Continuous batching with chunked prefill. A preempted sequence is later computed again.

    It plans from what has been launched, not from what has come back, so it can run a step ahead
    of the device.

    Once it is full, prompts wait until the share `gather` of the running sequences has ended, and
    are then read together.
    """

    def __init__(self, capacity: Capacity, *, prefix_caching: bool, gather: float = 0) -> None:
        self.capacity = capacity
        self.preemptions = 0
        self.cached_tokens = 0
        self.cache_counts = Counter(dict.fromkeys(COUNTERS, 0))
        self.waiting = WaitingQueue(capacity.max_num_seqs)
        self.running: dict[Sequence, None] = {}
        """Oldest first."""
        self._prefix_caching = prefix_caching
        self._gather = gather
        self.reset()

    def reset(self) -> None:
        """Forget all that the device holds, and send the running sequences back to wait."""
        for sequence in reversed(self.running):
            sequence.row, sequence.pages = 0, []
            self.waiting.put_back(sequence)
        self.running = {}
        self.waiting.running.clear()
        self.kv_cache = _manager_for(self.capacity)(
            self.capacity, self.cache_counts, prefix_caching=self._prefix_caching
        )
        self._full_at = 0  # How many were running, if the last try to admit found no room.

    def add(self, sequence: Sequence) -> None:
        assert len(sequence.tokens) < sequence.max_length <= self.capacity.max_length + 1
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._release(sequence)
        else:
            self.waiting.discard(sequence)

    def record(self, sequence: Sequence) -> None:
        """Take note that the host has appended a step's tokens to a sequence."""
        length = len(sequence.tokens) - 1
        if sequence.row and length // self.capacity.page_size > sequence.shared_pages:
            self.kv_cache.share(sequence, length)

    def take_back(self, unused: Iterable[tuple[Sequence, int]]) -> None:
        """Take note of how far short of its room for drafts each sequence of a step ended."""
        for sequence, count in unused:
            sequence.launched -= count

    def backlog(self) -> int:
        """Return how many tokens are still to be prefilled, less those whose pages are cached."""
        tokens = sum(max(0, each.prefill_end - each.launched) for each in self.running)
        for sequence in self.waiting:
            cached = len(self.kv_cache.cached_pages(sequence)) * self.capacity.page_size
            tokens += len(sequence.tokens) - cached
        return tokens

    def schedule(self) -> SchedulerOutput:
        output = self.kv_cache.begin_step()
        preemptions = self.preemptions
        if self._full_at:
            self._make_way()
        self._schedule_decodes(output)

        # A preempted sequence may have a token on its way, and must not start again without it.
        may_admit = self.preemptions == preemptions
        budget = self.capacity.max_num_batched_tokens - len(output.decodes)
        for_prompts = self._paced(budget, output.decodes)
        budget -= for_prompts - self._schedule_prefills(for_prompts, output, may_admit=may_admit)
        if self.capacity.max_drafts:
            output.rooms = [self._room_for_drafts(each, output) for each in output.decodes]
            output.spare_tokens = budget
        if not self.waiting:
            self.waiting.room = self.capacity.max_num_seqs
        return output

    def _schedule_decodes(self, output: SchedulerOutput) -> None:
        ready = [s for s in self.running if s.prefill_end <= s.launched < s.max_length - 1]
        for sequence, length in self.kv_cache.short_of_pages(ready, self.running):
            while sequence.row and not self.kv_cache.grow(sequence, length, output):
                self.waiting.room = len(self.running)
                self._preempt(next(iter(self._surplus()), None) or next(reversed(self.running)))

        output.decodes = [sequence for sequence in ready if sequence.row]
        for sequence in output.decodes:
            sequence.launched += 1
        if self._prefix_caching:
            # Attention reads a prefix once for the neighbours that share it.
            output.decodes.sort(key=attrgetter("pages"))

    def _paced(self, budget: int, decodes: list[Sequence]) -> int:
        if not (self.capacity.paces_streams and any(map(attrgetter("streams"), decodes))):
            return budget
        positions = [each.launched for each in self.running if each.launched < each.prefill_end]
        if upcoming := self.waiting.first():  # After a prefix hit, it may begin near its end.
            positions.append(len(upcoming.tokens))
        cost = 1 + max(positions, default=0) / DOUBLING_POSITION
        return min(budget, max(MIN_PACED_TOKENS, int(PACED_TOKENS / cost)))

    def _schedule_prefills(self, budget: int, output: SchedulerOutput, *, may_admit: bool) -> int:
        """Go on with the prompts that have begun, start more, and return the budget left."""
        begun = [sequence for sequence in self.running if sequence.launched < sequence.prefill_end]
        long = next((each for each in begun if each.prefill_end - each.launched >= budget), None)
        if may_admit and long:
            # A long prompt would take whole steps, so short ones get a share of each.
            for_long = budget - budget // SHARES
            self.waiting.let_pass(long, budget - for_long)
            while short := self._admit(output, max_tokens=budget - for_long):
                budget -= self._start(short, budget, output)
        for sequence in begun:
            if budget:
                budget -= self._schedule_chunk(sequence, budget, output)
        while budget and may_admit and (admitted := self._admit(output, self.capacity.max_length)):
            budget -= self._start(admitted, budget, output)
        return budget

    def _start(self, sequence: Sequence, budget: int, output: SchedulerOutput) -> int:
        """Schedule the first chunk of a sequence that was just admitted, and return its cost."""
        leader = output.prefills[-1].sequence if output.prefills else None
        copied = self.kv_cache.copy_common_tokens(sequence, leader) if leader else 0
        sequence.launched += copied
        output.admitted.append((sequence, sequence.launched))
        if not (copied or self.kv_cache.awaits_state(sequence)):
            return self._schedule_chunk(sequence, budget, output)
        # It runs in the next step. Counting it now keeps more from starting than fit in that one.
        return min(budget, sequence.prefill_end - sequence.launched)

    def _schedule_chunk(self, sequence: Sequence, budget: int, output: SchedulerOutput) -> int:
        start, scores = sequence.launched, sequence.scores_prompt
        stop = next((at for at in sequence.snapshot_lengths if at > start), sequence.prefill_end)
        sequence.launched = end = min(stop, start + budget)
        if end >= sequence.prompt_length:
            sequence.scores_prompt = False
        self.kv_cache.share(sequence, end)
        horizon, floor = 0 if scores else stop, sequence.replayed.start
        chunk = PromptChunk(start, end - start, horizon, sequence.prompt_length, floor)
        scored = max(0, end - max(start, sequence.scores_from)) if scores else 0
        output.prefills.append(Prefill(sequence, chunk, end == sequence.prefill_end, scored))
        return chunk.length

    def _room_for_drafts(self, sequence: Sequence, output: SchedulerOutput) -> int:
        """Set positions aside for a sequence's drafts. They get only pages that nobody wanted."""
        capacity = self.capacity
        # One position is left over, so that the next step need not wait to learn what this made.
        room = min(capacity.max_drafts, sequence.max_length - sequence.launched - 2)
        reach = sequence.launched + capacity.lookahead
        if room <= 0 or reach >= capacity.max_length:
            return 0
        if not self.kv_cache.grow(sequence, reach, output):
            return 0
        sequence.launched += room
        return room

    def _admit(self, output: SchedulerOutput, max_tokens: int) -> Sequence | None:
        """Start the next waiting sequence, if there is room for it and it is no longer."""
        sequence = self.waiting.first()
        if not sequence or len(sequence.tokens) > max_tokens or self._is_gathering(output):
            return None
        hit = self.kv_cache.find(sequence) if self.kv_cache.has_free_row else Hit()
        if hit is None:
            self._full_at = 0
            return None
        if not self.kv_cache.has_free_row or self.kv_cache.pages_short(sequence, hit):
            self._full_at = self.waiting.room = len(self.running)
            if self._prefix_caching:
                self.waiting.group_by_prefix(self.capacity.page_size)
            return self._admit_in_place_of(sequence, output, max_tokens)
        self._full_at = 0
        return self._place(sequence, hit, output)

    def _admit_in_place_of(
        self, blocked: Sequence, output: SchedulerOutput, max_tokens: int
    ) -> Sequence | None:
        """Go on with an earlier request's siblings, which need few pages, rather than idle."""
        if not self.kv_cache.has_free_row:
            return None
        for sequence in self.waiting.stood_aside_for(blocked):
            hit = self.kv_cache.find(sequence) if len(sequence.tokens) <= max_tokens else None
            if hit is None or 2 * len(hit.pages) < self.capacity.pages_for(sequence.prompt_length):
                continue
            if not self.kv_cache.pages_short(sequence, hit):
                return self._place(sequence, hit, output)
        return None

    def _place(self, sequence: Sequence, hit: Hit, output: SchedulerOutput) -> Sequence:
        self.running[sequence] = None
        self.waiting.note_start(sequence)
        self.waiting.room = max(self.waiting.room, len(self.running))
        self.kv_cache.allocate(sequence, hit, output)
        cached = hit.num_pages * self.capacity.page_size
        sequence.launched = cached - len(hit.replayed)
        sequence.replayed = hit.replayed
        sequence.prefill_end = len(sequence.tokens)
        sequence.snapshot_lengths = hit.snapshot_lengths
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
            self.cached_tokens += cached
        return sequence

    def _is_gathering(self, output: SchedulerOutput) -> bool:
        group = min(int(self._full_at * self._gather), len(self.waiting))
        return group > 1 and not output.prefills and self._full_at - len(self.running) < group

    def _make_way(self) -> None:
        """Preempt what an owner runs beyond its share, if that lets another's sequence start."""
        waiting, cache = self.waiting, self.kv_cache
        sequence = waiting.first()
        if not sequence or waiting.running[sequence.owner] >= waiting.share:
            return
        if not (surplus := self._surplus()):
            return
        short = cache.pages_short(sequence, Hit(cache.cached_pages(sequence)))
        if sum(map(cache.held_alone, surplus)) < short:
            return  # Siblings of one long prompt free little, and run best together.
        for victim in surplus:
            if short <= 0 and self.kv_cache.has_free_row:
                break
            short -= cache.held_alone(victim)
            self._preempt(victim)
        self._full_at = 0

    def _surplus(self) -> list[Sequence]:
        """Return what the largest owner runs beyond its share, newest first."""
        for owner, count in self.waiting.running.most_common(1):
            if count > self.waiting.share:
                own = [sequence for sequence in reversed(self.running) if sequence.owner == owner]
                return own[: count - self.waiting.share]
        return []

    def _preempt(self, sequence: Sequence) -> None:
        # Queued before it is released, so that no interrupt can lose it in between.
        self.waiting.put_back(sequence)
        self._release(sequence)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.waiting.note_stop(sequence)
        self.kv_cache.free(sequence)


def _manager_for(capacity: Capacity) -> type[KVCacheManager]:
    if capacity.windows:
        return SlidingWindowManager
    return SnapshotManager if capacity.num_snapshots else KVCacheManager
