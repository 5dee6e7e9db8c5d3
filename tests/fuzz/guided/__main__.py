"""Runs one target under atheris. It goes on after a failure, so that one run finds every kind."""

import random
import signal
import sys
import traceback
import zlib
from pathlib import Path

import atheris

from tests.fuzz.guided import load_target

CPU_SECONDS, MEMORY_MB, MAX_BYTES = 1, 3000, 600
INSTRUMENTED = ["deepinfer_core", "deepinfer_structured", "deepinfer_models", "deepinfer_v41"]
INSTRUMENTED += ["deepinfer_batch"]


class TooSlow(BaseException):
    pass


def interrupt(*_):
    raise TooSlow


def run(data):
    try:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            target.check(data)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except (Exception, TooSlow) as error:
        if isinstance(error, TooSlow) and target.may_time_out:
            (slow / f"{zlib.crc32(data):08x}").write_bytes(data)  # For a run to the deadline.
            return
        frames = traceback.extract_tb(error.__traceback__)
        *_, last = (
            f for f in frames if "site-packages" not in f.filename and f.name != "interrupt"
        )
        kind = folder / f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
        if not kind.exists() or len(data) < kind.stat().st_size:
            kind.write_bytes(data)
            print(f"FAILED {kind.name}: {error!r:.300} on {data!r:.300}", file=sys.stderr)


def mutate(data, max_size, seed):
    changed = target.mutate and target.mutate(data, random.Random(seed))
    return changed if changed and len(changed) <= max_size else atheris.Mutate(data, max_size)


name, folder, *flags = sys.argv[1:]
with atheris.instrument_imports(include=INSTRUMENTED, enable_loader_override=False):
    target = load_target(name)

folder = Path(folder)
(corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
(slow := folder / "slow").mkdir(exist_ok=True)
for index, sample in enumerate(target.seeds):
    (corpus / f"seed-{index}").write_bytes(sample)
    target.check(sample)  # Whatever is loaded at its first use must not count towards the limit.
escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in target.words)
(words := folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))

signal.signal(signal.SIGPROF, interrupt)
limits = f"-rss_limit_mb={MEMORY_MB}", f"-max_len={MAX_BYTES}", "-timeout=60"
files = f"-dict={words}", f"-artifact_prefix={folder}/", str(corpus)
atheris.Setup([name, "-print_final_stats=1", *limits, *files, *flags], run, custom_mutator=mutate)
atheris.Fuzz()
