"""Carries state out of the prefix cache and into it: to and from a store, or another engine.

What comes in only lengthens a prefix hit. It waits on the host until its sequence is admitted, so
it never holds a page that another sequence needs, and whatever fails to come is computed.
"""

from __future__ import annotations

import logging
import time
from collections import ChainMap, Counter, abc, deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from itertools import compress, islice, takewhile
from typing import NamedTuple

import safetensors.torch

from deepinfer_core.api import CacheStore, Entries, Media, Platform
from deepinfer_core.engine.constraints import IDLE_WAIT_SECONDS
from deepinfer_core.engine.kv_transfer.entries import entry_name, seal, unseal
from deepinfer_core.engine.kv_transfer.identity import Identity
from deepinfer_core.engine.model_runner import ModelRunner
from deepinfer_core.engine.prefix import SNAPSHOT
from deepinfer_core.engine.scheduler import Scheduler
from deepinfer_core.engine.sequence import SchedulerOutput, Sequence

logger = logging.getLogger("deepinfer")

MEDIA = b"media"
LOADERS = 4
# Loads run this many steps' worth of tokens ahead of the queue's head.
STEPS_AHEAD = 8
LOAD_TIMEOUT_SECONDS = 30.0
# A store that falls further behind than this misses some entries.
MAX_UNSAVED_BYTES = 2 << 30
MAX_KNOWN_KEYS = 1 << 18


class _Arrival(NamedTuple):
    payloads: dict[bytes, memoryview]
    stored: dict[bytes, bool]
    """What the load has learnt of the store."""


class KVConnector:
    def __init__(
        self,
        identity: Identity,
        store: CacheStore | None,
        platform: Platform,
        scheduler: Scheduler,
        runner: ModelRunner,
    ) -> None:
        self.identity, self._store = identity, store
        self.counts = Counter(loaded_entries=0, saved_entries=0)
        self._expected: dict[Sequence, Entries] = {}
        """The waiting sequences whose load has not ended, with what was handed over for each."""
        self._platform, self._scheduler, self._runner = platform, scheduler, runner
        self._loads: dict[Sequence, tuple[Future[_Arrival], float]] = {}
        self._overdue: Future[_Arrival] | None = None
        self._stored: set[bytes] = set()
        self._ended: list[Sequence] = []
        self._saves: deque[tuple[Future[int], int]] = deque()
        self._loaders = ThreadPoolExecutor(LOADERS, "deepinfer-load")
        self._saver = ThreadPoolExecutor(1, "deepinfer-save")
        self._failures: set[type] = set()
        if store:
            _ = identity.digest  # Now, and not in the first request's time.

    def expect(self, sequence: Sequence, entries: Entries | None) -> None:
        """Keep a new sequence waiting until any state for it has been looked for."""
        if self._scheduler.prefixes and (entries or self._store):
            self._expected[sequence], sequence.arrived = entries or {}, None

    def forget(self, sequence: Sequence) -> None:
        self._expected.pop(sequence, None)
        self._loads.pop(sequence, None)
        if self._store and sequence.row:
            self._ended.append(sequence)

    def load(self) -> None:
        """Before a step: start loads near the head of the queue, and deliver those that ended."""
        if not self._expected:
            return
        self._start_loads()
        if self._loads and not self._scheduler.running:
            wait([next(iter(self._loads.values()))[0]], IDLE_WAIT_SECONDS)
        for sequence, (load, deadline) in list(self._loads.items()):
            if load.done():
                self._deliver(sequence, load.result())
            elif time.monotonic() > deadline:
                self._report(TimeoutError(f"no answer in {LOAD_TIMEOUT_SECONDS:.0f} s"))
                self._overdue = load
                self._deliver(sequence, _Arrival({}, {}))

    def save(self, plan: SchedulerOutput) -> None:
        """After a step: store what it added to prompts, and the outputs that ended."""
        if not self._store:
            return
        while self._saves and self._saves[0][0].done():
            self.counts["saved_entries"] += self._saves.popleft()[0].result()
        sequences, self._ended = [each.sequence for each in plan.prefills] + self._ended, []
        if not sequences or sum(size for _, size in self._saves) > MAX_UNSAVED_BYTES:
            return
        if len(self._stored) > MAX_KNOWN_KEYS:
            self._stored.clear()
        keys, size, collect = self._read(sequences, leave_out=self._stored)
        if keys:
            self._stored.update(keys)
            self._saves.append((self._saver.submit(self._put, collect), size))

    def export(self, sequences: list[Sequence]) -> abc.Callable[[], Entries]:
        return self._read(sequences, leave_out=())[2]

    def export_media(self, spans: abc.Iterable[Media]) -> abc.Callable[[], Entries]:
        distinct = {self._name(MEDIA + media.digest): media for media in spans}
        vectors = [self._runner.media.encode(media).contiguous() for media in distinct.values()]
        download = self._platform.download(vectors)
        return lambda: {
            name: seal(name, memoryview(safetensors.torch.save({"vectors": span})))
            for name, span in zip(distinct, download(), strict=True)
        }

    def close(self) -> None:
        self._loaders.shutdown(wait=not self._stuck, cancel_futures=True)
        self._saver.shutdown()
        self.counts["saved_entries"] += sum(save.result() for save, _ in self._saves)
        if self._store:
            self._store.close()

    @property
    def _stuck(self) -> bool:
        return self._overdue is not None and not self._overdue.done()

    def _name(self, key: bytes) -> str:
        return entry_name(self.identity.digest, key)

    def _read(
        self, sequences: list[Sequence], *, leave_out: abc.Container[bytes]
    ) -> tuple[list[bytes], int, abc.Callable[[], Entries]]:
        """Start to copy what the prefix cache has of some sequences. Return its keys and size."""
        prefixes, rows = self._scheduler.prefixes, self._runner.rows
        pages: dict[bytes, int] = {}
        slots: dict[bytes, int] = {}
        if prefixes:
            rows.update(SchedulerOutput(saves=prefixes.take_snapshots()))
            for sequence in sequences:
                for wanted, held in zip((pages, slots), prefixes.locate(sequence), strict=True):
                    wanted.update((key, at) for key, at in held.items() if key not in leave_out)
        reads = rows.paged.read([*pages.values()]), rows.per_sequence.read([*slots.values()])
        keys = [*pages, *slots]
        size = len(pages) * rows.paged.item_bytes + len(slots) * rows.per_sequence.item_bytes

        def collect() -> Entries:
            pairs = zip(map(self._name, keys), reads[0]() + reads[1](), strict=True)
            return {name: seal(name, payload) for name, payload in pairs}

        return keys, size, collect

    def _put(self, collect: abc.Callable[[], Entries]) -> int:
        assert self._store
        try:
            self._store.put(entries := collect())
        except Exception as error:
            self._report(error)
            return 0
        return len(entries)

    def _start_loads(self) -> None:
        prefixes, capacity = self._scheduler.prefixes, self._scheduler.capacity
        assert prefixes
        budget = STEPS_AHEAD * capacity.max_num_batched_tokens
        twin: Sequence | None = None
        for sequence in islice(self._scheduler.waiting, capacity.max_num_seqs):
            if sequence not in self._expected or sequence in self._loads:
                pass
            elif self._stuck:
                self._deliver(sequence, _Arrival({}, {}))
            elif twin and twin.media is sequence.media and twin.tokens == sequence.tokens:
                self._loads[sequence] = self._loads[twin]
            else:
                chain = prefixes.usable_keys(sequence)
                held = ChainMap(*prefixes.locate(sequence))
                media = [MEDIA + each.digest for each in sequence.media]
                load = self._loaders.submit(
                    self._fetch, self._expected[sequence], media, chain, held
                )
                self._loads[sequence] = load, time.monotonic() + LOAD_TIMEOUT_SECONDS
                twin = sequence
            if (budget := budget - len(sequence.tokens)) <= 0:
                break

    def _fetch(
        self, given: Entries, media: list[bytes], chain: list[bytes], held: abc.Container[bytes]
    ) -> _Arrival:
        """On a loader's thread: gather what would lengthen the hit that the device has."""
        snapshots = [SNAPSHOT + key for key in chain if self._scheduler.capacity.num_snapshots]
        names = {key: self._name(key) for key in (*media, *chain, *snapshots)}
        payloads, stored = {}, dict[bytes, bool]()
        rows, is_snapshot = self._runner.rows, set(snapshots)

        def take(entries: Entries, keys: abc.Iterable[bytes]) -> None:
            for key in keys:
                payload = unseal(names[key], entries.get(names[key], b""))
                items = rows.per_sequence if key in is_snapshot else rows.paged
                if payload and (key in media or len(payload) == items.item_bytes):
                    payloads[key] = payload

        take(given, names)
        if not (self._store and chain):
            return _Arrival(payloads, stored)
        try:
            asked = chain + snapshots
            stored.update(zip(asked, self._store.has([names[key] for key in asked]), strict=True))
            at_hand = {key for key in asked if key in held or key in payloads}
            pages = list(takewhile(lambda key: key in at_hand or stored[key], chain))
            usable = [key for key in snapshots[: len(pages)] if key in at_hand or stored[key]]
            wanted = [key for key in pages + usable[-1:] if key not in at_hand]
            take(self._store.get([names[key] for key in wanted]), wanted)
            stored.update((key, key in payloads) for key in wanted)
        except Exception as error:
            self._report(error)
        return _Arrival(payloads, stored)

    def _deliver(self, sequence: Sequence, arrival: _Arrival) -> None:
        payloads, stored = arrival
        self._stored.difference_update(stored)
        self._stored.update(compress(stored, stored.values()))
        self.counts["loaded_entries"] += len(payloads)
        sequence.media = tuple(
            _with_vectors(media, payloads.get(MEDIA + media.digest)) for media in sequence.media
        )
        sequence.arrived = payloads
        self._loads.pop(sequence, None)
        del self._expected[sequence]

    def _report(self, error: Exception) -> None:
        """Each kind of failure is logged once: a store that is down fails for every request."""
        if type(error) not in self._failures:
            self._failures.add(type(error))
            logger.warning("the cache store failed, and its entries are recomputed: %r", error)


def _with_vectors(media: Media, payload: memoryview | None) -> Media:
    with suppress(safetensors.SafetensorError, KeyError):
        vectors = safetensors.torch.load(bytes(payload or b""))["vectors"]
        if vectors.shape[:-1] == (media.length,):
            return replace(media, vectors=vectors)
    return media
