"""Brings KV cache entries in, from a store or from the engine that had a request before.

What comes in only lengthens a prefix hit. It waits on the host until its sequence is admitted, so
it never holds a page that another sequence needs, and whatever fails to come is computed.
"""

from __future__ import annotations

import time
from collections import ChainMap, abc
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import islice, takewhile

from deepinfer_core.api import Entries
from deepinfer_core.engine.device.kv_cache import StateItems, WindowItems
from deepinfer_core.engine.kv_transfer.entries import (
    MEDIA,
    unpack_entry,
    with_vectors,
)
from deepinfer_core.engine.kv_transfer.store_client import StoreClient
from deepinfer_core.engine.peers import Peers
from deepinfer_core.engine.prefix import PrefixCache
from deepinfer_core.engine.scheduler import Scheduler
from deepinfer_core.engine.sequence import Sequence

THREADS = 4
# Loads run this many steps' worth of tokens ahead of the queue's head.
STEPS_AHEAD = 8
TIMEOUT_SECONDS = 30.0
# An engine with nothing to run waits this long for a load, so that its loop does not spin.
IDLE_WAIT_SECONDS = 0.01


@dataclass
class _Loaded:
    payloads: dict[bytes, memoryview] = field(default_factory=dict)
    in_store: dict[bytes, bool] = field(default_factory=dict)
    """What the load has learnt of the store."""


@dataclass(frozen=True)
class _Load:
    future: Future[_Loaded]
    deadline: float


class KVLoader:
    def __init__(
        self,
        name_of: abc.Callable[[bytes], str],
        store: StoreClient | None,
        scheduler: Scheduler,
        pages: StateItems,
        companions: StateItems | WindowItems,
        peers: Peers,
    ) -> None:
        self.loaded_entries = 0
        self._name_of, self._store, self._scheduler = name_of, store, scheduler
        self._page_bytes, self._companion_bytes = pages.item_bytes, companions.item_bytes
        self._waiting: dict[Sequence, Entries] = {}
        """The sequences whose load has not ended, with what was handed over for each."""
        self._loads: dict[Sequence, _Load] = {}
        self._ended: dict[Sequence, _Loaded] = {}
        """Loads that wait for those of the peers, which have the other heads' state."""
        self._peers = peers
        self._overdue: _Load | None = None
        self._threads = ThreadPoolExecutor(THREADS, "deepinfer-load")

    def add(self, sequence: Sequence, handed_over: Entries | None) -> None:
        if self._scheduler.kv_cache.prefixes and (handed_over or self._store):
            self._waiting[sequence], sequence.arrived = handed_over or {}, None

    def remove(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        self._loads.pop(sequence, None)
        self._ended.pop(sequence, None)

    def clear(self) -> None:
        """Forget all that has come, or is coming, for the sequences that wait."""
        self._waiting.clear()
        self._loads.clear()
        self._ended.clear()
        for sequence in self._scheduler.waiting:
            sequence.arrived = {}

    def poll(self) -> None:
        """Start loads near the head of the queue, and deliver those that have ended."""
        if not self._waiting:
            return
        self._start_loads()
        if self._loads and not self._scheduler.running:
            wait([next(iter(self._loads.values())).future], IDLE_WAIT_SECONDS)
        for sequence, load in list(self._loads.items()):
            if load.future.done():
                self._end(sequence, load.future.result())
            elif self._store and time.monotonic() > load.deadline:
                self._store.report(TimeoutError(f"no answer in {TIMEOUT_SECONDS:.0f} s"))
                self._overdue = load
                self._end(sequence, _Loaded())
        ours = {each.arrival: loaded.payloads.keys() for each, loaded in self._ended.items()}
        common = self._peers.common(ours)
        for sequence in [each for each in self._ended if each.arrival in common]:
            loaded = self._ended[sequence].payloads
            self._deliver(sequence, {key: loaded[key] for key in common[sequence.arrival]})

    def close(self) -> None:
        self._threads.shutdown(wait=not self._store_hangs, cancel_futures=True)

    @property
    def _store_hangs(self) -> bool:
        return self._overdue is not None and not self._overdue.future.done()

    def _start_loads(self) -> None:
        capacity = self._scheduler.capacity
        budget = STEPS_AHEAD * capacity.max_num_batched_tokens
        previous: Sequence | None = None
        for sequence in islice(self._scheduler.waiting, capacity.max_num_seqs):
            if sequence not in self._waiting or sequence in self._loads or sequence in self._ended:
                pass
            elif self._store_hangs:
                self._end(sequence, _Loaded())
            elif previous and _same_prompt(previous, sequence):
                self._loads[sequence] = self._loads[previous]
            else:
                self._loads[sequence], previous = self._start_load(sequence), sequence
            if (budget := budget - len(sequence.tokens)) <= 0:
                break

    def _start_load(self, sequence: Sequence) -> _Load:
        prefixes = self._scheduler.kv_cache.prefixes
        assert prefixes
        pages = prefixes.usable_keys(sequence)
        on_device = ChainMap(*prefixes.locate(sequence))
        media = [MEDIA + span.digest for span in sequence.media]
        future = self._threads.submit(
            self._fetch, prefixes, self._waiting[sequence], media, pages, on_device
        )
        return _Load(future, time.monotonic() + TIMEOUT_SECONDS)

    def _fetch(
        self,
        prefixes: PrefixCache,
        handed_over: Entries,
        media: list[bytes],
        pages: list[bytes],
        on_device: abc.Container[bytes],
    ) -> _Loaded:
        """On one of the threads: gather what would lengthen the hit that the device has."""
        companions = prefixes.companions(pages)
        names = {key: self._name_of(key) for key in (*media, *pages, *companions)}
        sizes = dict.fromkeys(pages, self._page_bytes)
        sizes |= dict.fromkeys(companions, self._companion_bytes)

        def unpack(entries: Entries, keys: abc.Iterable[bytes]) -> dict[bytes, memoryview]:
            payloads = {key: unpack_entry(names[key], entries.get(names[key], b"")) for key in keys}
            return {
                key: payload
                for key, payload in payloads.items()
                if payload is not None and len(payload) == sizes.get(key, len(payload))
            }

        payloads = unpack(handed_over, names)
        if not (self._store and pages):
            return _Loaded(payloads)
        in_store = self._store.has({key: names[key] for key in sizes})
        at_hand = {key for key in sizes if key in on_device or key in payloads}
        available = at_hand.union(filter(in_store.get, sizes))
        hit = prefixes.entries_of_hit(list(takewhile(available.__contains__, pages)), available)
        if wanted := [key for key in hit if key not in at_hand]:
            payloads |= unpack(self._store.get([names[key] for key in wanted]), wanted)
        return _Loaded(payloads, in_store | {key: key in payloads for key in wanted})

    def _end(self, sequence: Sequence, loaded: _Loaded) -> None:
        self._loads.pop(sequence, None)
        self._ended[sequence], in_store = loaded, loaded.in_store
        if self._store:
            absent = [key for key, present in in_store.items() if not present]
            self._store.learn(filter(in_store.get, in_store), absent)

    def _deliver(self, sequence: Sequence, payloads: dict[bytes, memoryview]) -> None:
        self.loaded_entries += len(payloads)
        sequence.media = tuple(
            with_vectors(span, payloads.get(MEDIA + span.digest)) for span in sequence.media
        )
        sequence.arrived = payloads
        self.remove(sequence)


def _same_prompt(one: Sequence, other: Sequence) -> bool:
    """The `n` outputs of a request share one load."""
    same_salt = one.cache_salt == other.cache_salt
    return same_salt and one.media is other.media and one.tokens == other.tokens
