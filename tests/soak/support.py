"""What both soak tests share: their length, their requests, their pace and their view of memory.

    SOAK_SECONDS=1800 pytest tests/soak --slow -s

`SOAK_SEED` draws other requests and disturbances. `SOAK_CORES` is the share of a core that a test
may use, on a machine that has other work. `-s` shows what happened.
"""

import math
import os
import random
import statistics
import time

SECONDS = float(os.environ.get("SOAK_SECONDS", "60"))
SEED = int(os.environ.get("SOAK_SEED", "0"))
CORES = float(os.environ.get("SOAK_CORES", "inf"))
# The rest of the time belongs to one process, since a restart would hide a leak.
SHARE_WITH_KILLS = 0.55
# The KV cache is too small for a full batch, so that sequences are preempted.
SETTINGS = ["--kv-cache-tokens=1024", "--max-num-seqs=16", "--max-num-batched-tokens=256"]
MIB = 1 << 20
FLAT_WITHIN_BYTES = 4 * MIB

WORDS = ["the", "a", "page", "cache", "row", "disk", "naïve", "数据", "🙂", "\n", '"', "\\"]
BAD_BODIES = [
    {"prompt": "too long " * 200},
    {"prompt": [1, 2, 10**9]},
    {"prompt": "x", "temperature": -1},
    {"prompt": "x", "max_tokns": 4},
    {"prompt": "\ud800"},
    {"prompt": None},
]
BAD_GRAMMAR = {"prompt": "x", "regex": "("}
BAD_JSON = [b'{"prompt": "cut sho', b"7", b'{"prompt": "\xff\xfe"}', b"[" * 1000]


def draw_bodies(count):
    """Chat and completion requests, each with one right answer. Many share a prefix."""
    rng = random.Random(SEED)

    def text(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    openings = ["", *(text(40) for _ in range(4))]
    extras = [{}, {"n": 3}, {"top_k": 8}, {"stop": ["e", "7"]}, {"regex": "[a-f]{2,9}"}]
    extras += [{"temperature": 0}, {"frequency_penalty": 1}]
    for seed in range(count):
        prompt = rng.choice(openings) + text(20)
        if rng.random() < 0.5:
            body = {"prompt": prompt, "logprobs": 1}
        else:
            body = {"messages": [{"role": "user", "content": prompt}], "logprobs": True}
        yield body | {"seed": seed, "max_tokens": rng.randint(1, 24)} | rng.choice(extras)


def draw_places(rng, bodies, count, *, grammars):
    """To start the grammar compiler takes longer than a short run does, so most do without."""
    places = [place for place, body in enumerate(bodies) if grammars or "regex" not in body]
    return rng.choices(places, k=count)


def draw_bad(rng, *, grammars):
    return rng.choice(BAD_BODIES + BAD_JSON + [BAD_GRAMMAR] * grammars)


def salted(rng, body):
    """A new salt leaves the answer as it is, and makes the prompt new to every cache."""
    return body | {"cache_salt": rng.randbytes(8).hex()} if rng.random() < 0.5 else body


def essence(value):
    """A reply without what may differ between runs: its ids, its time and its cache hits."""
    if isinstance(value, list):
        return [*map(essence, value)]
    if not isinstance(value, dict):
        return value
    varying = ("id", "item_id", "created", "created_at", "completed_at", "input_tokens")
    return {k: essence(v) for k, v in value.items() if k not in varying and "cache" not in k}


def disturbances(rng, kinds):
    """Yield each kind once in each round, for as many rounds as it takes to fill the time."""
    deadline = time.monotonic() + SHARE_WITH_KILLS * SECONDS
    yield from rng.sample(kinds, len(kinds))
    while True:
        for kind in rng.sample(kinds, len(kinds)):
            if time.monotonic() > deadline:
                return
            yield kind


class Pace:
    def __init__(self):
        self._began = time.monotonic()

    def rest(self, cpu_seconds):
        """How long to pause after using this much since the start, to keep within `CORES`."""
        return max(0, self._began + cpu_seconds / CORES - time.monotonic())


def cpu_seconds(process):
    return math.fsum(process.cpu_times()[:2])


def resident_bytes(process):
    """Without the pages of mapped files, which the system takes and gives as it likes."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def early_and_late(samples):
    """The medians of the second quarter and of the last. In the first, caches fill."""
    quarter = len(samples) // 4
    assert quarter >= 2
    return map(statistics.median, (samples[quarter : 2 * quarter], samples[-quarter:]))


def check_flat(name, early, late):
    print(f"{name}: {early / MIB:.1f} MiB early in its work, and {late / MIB:.1f} MiB at the end")
    assert late - early < FLAT_WITHIN_BYTES
