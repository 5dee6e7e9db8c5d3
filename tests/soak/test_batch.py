"""One `deepinfer batch` job, whose input grows between runs that end in every way."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from pyarrow import parquet

from tests.soak import support
from tests.soak.support import CORES, SECONDS, SEED, SETTINGS, Pace, essence

pytestmark = pytest.mark.slow

BODIES = sorted(support.draw_bodies(200), key=lambda body: "regex" in body)
MOMENTS = ("start", "rows", "table")
ENDINGS = [
    *((how, moment) for how in ("SIGKILL", "full disk") for moment in MOMENTS),
    *((how, "rows") for how in ("SIGINT", "SIGTERM", "disconnect")),
]


class Job:
    def __init__(self, folder, model):
        folder.mkdir()
        self.input, self.output = folder / "in.jsonl", folder / "out.parquet"
        self.journal, self.draft = (
            folder / "out.parquet.job" / name for name in ("results.jsonl", "draft")
        )
        self.arguments = ["-m", model, "-i", self.input, "-o", self.output, *SETTINGS]
        self.rows = {}
        """By its id, each row's place in `BODIES`, or None if it is bad."""

    def add(self, body, place):
        named = isinstance(body, dict)
        name = f"{'row' if named else 'auto'}-{len(self.rows) + 1}"
        self.rows[name] = place
        with self.input.open("ab") as file:
            file.write((json.dumps({"custom_id": name} | body).encode() if named else body) + b"\n")

    def add_at_random(self, rng, count, *, grammars=False):
        for place in support.draw_places(rng, BODIES, count, grammars=grammars):
            if self.rows and rng.random() < 0.05:  # The first row tells the file's format.
                self.add(support.draw_bad(rng, grammars=grammars), None)
            else:
                self.add(support.salted(rng, BODIES[place]), place)

    @property
    def size(self):
        return self.journal.stat().st_size if self.journal.exists() else 0

    def saved(self):
        """The whole lines of the journal, by their ids."""
        lines = self.journal.read_bytes().split(b"\n")[:-1] if self.size else []
        rows = {json.loads(line)["custom_id"]: line for line in lines}
        assert len(rows) == len(lines), "a row is doubled"
        return rows

    @contextmanager
    def running(self):
        command = [sys.executable, Path(__file__).with_name("audited.py"), "batch", *self.arguments]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        flags = ["--accelerator=cpu", "--batch-invariant"]
        with psutil.Popen([*command, *flags], env=environment, **pipes) as process:
            run = Run(process)
            try:
                yield run
            finally:
                if process.poll() is None:
                    process.kill()


class Run:
    def __init__(self, process):
        self.process, self._pace = process, Pace()
        self.cpu_seconds = 0

    def lasts_until(self, condition):
        """Let the job work, and return False if it ends first."""
        deadline = time.monotonic() + 600 + 2 * SECONDS
        while self.process.poll() is None:
            if condition():
                return True
            assert time.monotonic() < deadline, "the job hangs"
            self.cpu_seconds = support.cpu_seconds(self.process)
            if rest := self._pace.rest(self.cpu_seconds):
                self.process.suspend()
                time.sleep(rest)
                self.process.resume()
            time.sleep(0.02)
        return False

    def end(self):
        """Wait for the job, and return its exit status."""
        self.lasts_until(lambda: False)
        self.log = "" if self.process.stderr.closed else self.process.stderr.read()
        assert "Traceback" not in self.log, self.log
        return self.process.returncode


def is_answer(line):
    return line.endswith(b'"error": null}')


def disturb(job, rng, how, moment):
    """Run the job, and end it in this way. Return whether that came in time."""
    size, began = job.size, time.time()

    def writes_table():
        return any(path.stat().st_mtime > began for path in job.draft.parent.glob(job.draft.name))

    with job.running() as run:
        start, more = rng.uniform(0.2, 4), rng.randrange(1, 100_000)
        moments = {
            "start": lambda: run.cpu_seconds > start,
            "rows": lambda: job.size > size + more,
            "table": writes_table,
        }
        if not run.lasts_until(moments[moment]):
            assert run.end() == 1, run.log
            return False
        if how == "full disk":
            limit = job.size + rng.randrange(5000) if moment == "rows" else rng.randrange(5000)
            run.process.rlimit(resource.RLIMIT_FSIZE, (limit, limit))
        elif how == "disconnect":  # Whoever read its log has gone, and it must finish all the same.
            run.process.stderr.close()
        else:
            run.process.send_signal(getattr(signal, how))
        status = run.end()
    expected = {"full disk": 2, "disconnect": 1, "SIGINT": 130, "SIGTERM": -15, "SIGKILL": -9}[how]
    assert status in (expected, 1), run.log
    if status == 1:
        assert job.saved().keys() == job.rows.keys(), run.log
    if status == 2:
        assert "File too large" in run.log or "TMPDIR" in run.log, run.log
    return status == expected


def test_a_job_loses_and_doubles_no_row(model, tmp_path):
    rng, counts = random.Random(SEED), Counter()
    calm = Job(tmp_path / "calm", model)
    for place, body in enumerate(BODIES):
        calm.add(body, place)
    with calm.running() as run:
        run.lasts_until(lambda: calm.size)
        began, first = run.cpu_seconds, len(calm.saved())
        run.lasts_until(lambda: calm.size > 250_000)
        rows_a_second = min(CORES, 1) * (len(calm.saved()) - first) / (run.cpu_seconds - began)
        assert run.end() == 0, run.log
    answers = {calm.rows[name]: json.loads(line) for name, line in calm.saved().items()}
    answers = {place: essence(row["response"]["body"]) for place, row in answers.items()}

    job, kept = Job(tmp_path / "disturbed", model), {}

    def check_that_no_answer_is_lost_or_made_again():
        now = {name: line for name, line in job.saved().items() if is_answer(line)}
        assert kept.items() <= now.items()
        kept.update(now)
        if job.output.exists():
            assert parquet.read_metadata(job.output).num_rows

    for how, moment in support.disturbances(rng, ENDINGS):
        in_time = False
        while not in_time:
            left = sum(place is not None for place in job.rows.values()) - len(kept)
            job.add_at_random(rng, max(0, 120 - left))
            in_time = disturb(job, rng, how, moment)
            counts[f"{how} at the {moment}" if in_time else "too late"] += 1
            assert counts["too late"] <= 3 + counts.total() // 4
            counts["torn lines"] += bool(job.size) and job.journal.read_bytes()[-1:] != b"\n"
            check_that_no_answer_is_lost_or_made_again()

    count = round((1 - support.SHARE_WITH_KILLS) * SECONDS * rows_a_second)
    job.add_at_random(rng, max(count, 1000), grammars=True)
    size, resident = job.size, {}
    job.draft.unlink(missing_ok=True)

    def has_every_row():
        resident[job.size >> 16] = support.resident_bytes(run.process)
        return job.draft.exists()

    with job.running() as run:
        assert run.lasts_until(lambda: job.size > size)
        run.lasts_until(has_every_row)
        assert run.end() == 1, run.log
        stats = json.loads(run.process.stdout.readline())
    counts["rows in the last run"] = len(job.rows) - len(kept)
    check_that_no_answer_is_lost_or_made_again()
    counts.update(rows=len(job.rows), bad_rows=len(job.rows) - len(kept))
    print(dict(sorted(counts.items())), stats, sep="\n")

    saved, texts = job.saved(), []
    assert saved.keys() == job.rows.keys()
    for name, place in job.rows.items():
        row = json.loads(saved[name])
        if place is None:
            assert row["error"]["line"] == int(name.partition("-")[2])
            texts.append(None)
        else:
            assert essence(row["response"]["body"]) == answers[place], name
            for choice in answers[place]["choices"]:
                texts.append(choice["text"] if "text" in choice else choice["message"]["content"])
    assert parquet.read_table(job.output)["generated_text"].to_pylist() == texts
    assert stats["free_pages"] == stats["total_pages"]
    assert stats["running"] == stats["waiting"] == 0
    assert stats["preemptions"] and stats["cached_tokens"] and counts["bad_rows"]
    assert counts["torn lines"]
    support.check_flat("the job", *support.early_and_late(list(resident.values())[:-1]))
