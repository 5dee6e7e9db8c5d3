"""Connects the prefix cache to the outside: to a cache store, and to other engines."""

from __future__ import annotations

from collections import abc, deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from deepinfer_core.api import CacheStore, Entries, Media, Platform
from deepinfer_core.engine.kv_transfer.entries import MEDIA, entry_name, pack_entry, pack_vectors
from deepinfer_core.engine.kv_transfer.identity import Identity
from deepinfer_core.engine.kv_transfer.loader import KVLoader
from deepinfer_core.engine.kv_transfer.store_client import StoreClient
from deepinfer_core.engine.model_runner import ModelRunner
from deepinfer_core.engine.scheduler import Scheduler
from deepinfer_core.engine.sequence import SchedulerOutput, Sequence

# A store that falls further behind than this misses some entries.
MAX_UNSAVED_BYTES = 2 << 30


class _Download(NamedTuple):
    """Pages and snapshots on their way to the host."""

    keys: list[bytes]
    nbytes: int
    collect: abc.Callable[[], Entries]
    """Waits for them. Any thread may call it."""


class _Save(NamedTuple):
    saved_entries: Future[int]
    nbytes: int


class KVConnector:
    """It copies state out itself, and brings it in through a `KVLoader`."""

    def __init__(
        self,
        identity: Identity,
        store: CacheStore | None,
        platform: Platform,
        scheduler: Scheduler,
        runner: ModelRunner,
    ) -> None:
        self.identity = identity
        self._store = StoreClient(store) if store else None
        self._platform, self._scheduler, self._runner = platform, scheduler, runner
        cache = runner.kv_cache
        self._loader = KVLoader(
            self._name_of, self._store, scheduler, cache.paged, cache.companions, runner.peers
        )
        self._finished: list[Sequence] = []
        self._saves: deque[_Save] = deque()
        self._saved_entries = 0
        self._saver = ThreadPoolExecutor(1, "deepinfer-save")
        if store:
            _ = identity.digest  # Now, and not in the first request's time.

    @property
    def counts(self) -> dict[str, int]:
        return {"loaded_entries": self._loader.loaded_entries, "saved_entries": self._saved_entries}

    def rename(self, identity: Identity) -> None:
        """The weights have changed. Entries on their way out keep the names of the old ones."""
        self._loader.clear()
        if self._store:
            self._store.known_keys.clear()
            _ = identity.digest  # A trainer may soon overwrite the files.
        self.identity = identity

    def expect(self, sequence: Sequence, entries: Entries | None) -> None:
        """Keep a new sequence waiting until any state for it has been looked for."""
        self._loader.add(sequence, entries)

    def forget(self, sequence: Sequence) -> None:
        self._loader.remove(sequence)
        if self._store and sequence.row:
            self._finished.append(sequence)

    def load(self) -> None:
        """Before a step: bring in state for the sequences that will soon be admitted."""
        self._loader.poll()

    def save(self, scheduled: SchedulerOutput) -> None:
        """After a step: store what it added to prompts, and the outputs that have finished."""
        if not (store := self._store):
            return
        while self._saves and self._saves[0].saved_entries.done():
            self._saved_entries += self._saves.popleft().saved_entries.result()
        sequences = [prefill.sequence for prefill in scheduled.prefills] + self._finished
        self._finished = []
        if not sequences:
            return
        # A download also takes the snapshots that are due, which must not depend on a store's pace.
        behind = sum(save.nbytes for save in self._saves) > MAX_UNSAVED_BYTES
        download = self._download([] if behind else sequences, leave_out=store.known_keys)
        if download.keys:
            store.learn(download.keys)
            saved_entries = self._saver.submit(store.put, download.collect)
            self._saves.append(_Save(saved_entries, download.nbytes))

    def export(self, sequences: list[Sequence]) -> abc.Callable[[], Entries]:
        return self._download(sequences, leave_out=()).collect

    def export_media(self, spans: abc.Iterable[Media]) -> abc.Callable[[], Entries]:
        distinct = {self._name_of(MEDIA + media.digest): media for media in spans}
        vectors = [self._runner.media.encode(media).contiguous() for media in distinct.values()]
        download = self._platform.download(vectors)
        return lambda: {
            name: pack_entry(name, pack_vectors(span))
            for name, span in zip(distinct, download(), strict=True)
        }

    def close(self) -> None:
        self._loader.close()
        self._saver.shutdown()
        self._saved_entries += sum(save.saved_entries.result() for save in self._saves)
        if self._store:
            self._store.close()

    def _name_of(self, key: bytes) -> str:
        return entry_name(self.identity.digest, key)

    def _download(self, sequences: list[Sequence], *, leave_out: abc.Container[bytes]) -> _Download:
        """Start to copy what the prefix cache has of some sequences."""
        prefixes, cache = self._scheduler.kv_cache.prefixes, self._runner.kv_cache
        pages: dict[bytes, int] = {}
        slots: dict[bytes, Any] = {}
        if prefixes:
            cache.update(SchedulerOutput(saves=prefixes.take_snapshots()))
            for sequence in sequences:
                for wanted, held in zip((pages, slots), prefixes.locate(sequence), strict=True):
                    wanted.update((key, at) for key, at in held.items() if key not in leave_out)
        wait_for_pages = cache.paged.read([*pages.values()])
        wait_for_snapshots = cache.companions.read([*slots.values()])
        keys, identity = [*pages, *slots], self.identity

        def collect() -> Entries:
            payloads = wait_for_pages() + wait_for_snapshots()
            names = (entry_name(identity.digest, key) for key in keys)
            named = zip(names, payloads, strict=True)
            return {name: pack_entry(name, payload) for name, payload in named}

        nbytes = len(pages) * cache.paged.item_bytes + len(slots) * cache.companions.item_bytes
        return _Download(keys, nbytes, collect)
