import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from deepinfer_kvstore.directory import DirectoryStore
from deepinfer_kvstore.memory import MemoryStore
from deepinfer_kvstore.tiers import Tiers

HOUR = 3600


def chain(label, count):
    """Entries of 100 bytes."""
    names = (hashlib.sha256(f"{label}{index}".encode()).hexdigest() for index in range(count))
    return {name: name.encode().ljust(100) for name in names}


@pytest.fixture(params=["memory", "directory"])
def store(request, tmp_path):
    made = MemoryStore(1000) if request.param == "memory" else DirectoryStore(tmp_path, 1000, HOUR)
    with closing(made):
        yield made


def test_the_least_used_prompt_goes_first_and_from_its_end(store):
    used, unused, new = chain("a", 4), chain("b", 4), chain("c", 3)
    store.put(used)
    store.put(unused)
    store.has([*used])
    store.put(new)
    assert store.get([*used, *new]) == used | new
    assert store.has([*unused]) in ([True, True, True, False], [True, True, False, False])


def test_a_save_that_is_larger_than_the_store_keeps_its_beginning(store):
    store.put(entries := chain("a", 30))
    assert 9 <= len(kept := store.get([*entries])) <= 10
    assert [*kept] == [*entries][: len(kept)]


def test_old_entries_expire_and_other_files_stay(tmp_path):
    with closing(DirectoryStore(tmp_path, 1000, HOUR)) as store:
        store.put(chain("a", 1))
        [old] = tmp_path.glob("*/*")
        torn, notes = old.with_suffix(".0123456789abcdef.part"), old.with_name("notes")
        for path in (old, torn, notes):
            path.touch()
            os.utime(path, (time.time() - 2 * HOUR,) * 2)
        assert store.has([old.name]) == [False]
        store.put(chain("b", 2))
    assert (old.exists(), torn.exists(), notes.exists()) == (False, False, True)


def test_a_reader_never_sees_half_an_entry(tmp_path):
    [name], versions = chain("a", 1), [bytes([value]) * 500_000 for value in range(2)]

    def work(number):
        with closing(DirectoryStore(tmp_path, 10**9, HOUR)) as store:
            for _ in range(20):
                store.put({name: versions[number % 2]})
                assert store.get([name])[name] in versions

    with ThreadPoolExecutor(4) as engines:
        list(engines.map(work, range(4)))


def test_a_higher_tier_keeps_what_a_lower_one_found():
    higher, lower, entries = MemoryStore(1000), MemoryStore(1000), chain("a", 2)
    lower.put(entries)
    tiers = Tiers([higher, lower])
    assert tiers.has([*entries, *chain("b", 1)]) == [True, True, False]
    assert tiers.get([*entries]) == higher.get([*entries]) == entries
