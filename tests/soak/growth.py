"""Measures how CPU time and peak memory grow at ten times the rows, the lengths and `n`.

    python -m tests.soak.growth batch|serve [rows] [prompt] [output] [n] [--SETTING=VALUE]...

The model computes nothing, so that attention's own quadratic cost hides no other. Each figure is
what a size costs beyond the smallest size, 1. In proportion, ten times the size costs ten times as
much, or less. The server's figures are those of all its processes, and need Linux.
"""

import json
import logging
import os
import random
import re
import string
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil

from deepinfer_core import cli
from tests.soak.support import MIB, cpu_seconds
from tests.support.plugins import write_entry_point
from tests.support.scripted import write_scripted

SETTINGS = ["--max-num-seqs=256", "--kv-cache-tokens=1048576", "--max-model-len=65536"]
SETTINGS += [each for each in sys.argv[2:] if each.startswith("--")]
CLIENTS = 32
SMALL = {"rows": 32, "prompt": 200, "output": 16, "n": 1}
USUAL = {"rows": 1000, "prompt": 4000, "output": 200, "n": 100}


def bodies(rows, prompt, output, n):
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_letters, k=4)) for _ in range(500)]
    for _ in range(rows):
        text = " ".join(rng.choices(words, k=-(-prompt // 5)))
        messages = [{"role": "user", "content": text}]
        yield {"messages": messages, "max_tokens": output, "n": n, "stop": "never", "seed": 0}


@contextmanager
def batch(model):
    """Each job is a fork, so that it has a peak of its own and no imports to pay for."""
    rows, output = model / "in.jsonl", model / "out.jsonl"
    command = ["batch", f"--model={model}", f"--input={rows}", f"--output={output}", *SETTINGS]

    def write(requests):
        output.unlink(missing_ok=True)
        with rows.open("w") as file:
            file.writelines(json.dumps(body) + "\n" for body in requests)

    def measure(requests):
        write(requests)
        if not (child := os.fork()):
            os._exit(cli.main(command))
        _, status, usage = os.wait4(child, 0)
        assert status == 0
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10

    logging.disable(logging.INFO)
    write(bodies(**SMALL))
    assert cli.main(command) == 0
    yield measure


@contextmanager
def serve(model):
    from tests.serve.servers import CHAT, Server

    def ask(numbered):
        number, body = numbered
        status, reply = server.ask(CHAT, body | {"stream": number % 2 == 1})
        assert status == 200, reply

    def family():
        front = psutil.Process(server.process.pid)
        return [front, *front.children(recursive=True)]

    def peak(process):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) << 10

    def measure(requests):
        before = sum(map(cpu_seconds, family()))
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(ask, enumerate(requests)))
        return sum(map(cpu_seconds, family())) - before, sum(map(peak, family()))

    with Server("serve", f"--model={model}", *SETTINGS) as server:
        measure(bodies(**SMALL | {"prompt": 20_000}))  # This starts the helper processes.
        yield measure


def main():
    start = {"batch": batch, "serve": serve}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as name:
        model = write_scripted(Path(name), logits={97: 0, 98: 0}, architectures=["Weightless"])
        write_entry_point(model, "weightless", "tests.soak.weightless")
        sys.path.append(name)
        os.environ["PYTHONPATH"] = os.pathsep.join([name, str(Path(__file__).parents[2])])
        for what in [each for each in sys.argv[2:] if each not in SETTINGS] or USUAL:
            usual = USUAL[what]
            with start(model) as measure:
                sizes = 1, usual, 10 * usual
                least, *costs = (measure(bodies(**SMALL | {what: size})) for size in sizes)
            seconds = [cost[0] - least[0] for cost in costs]
            more = [(cost[1] - least[1]) / MIB for cost in costs]
            print(
                f"{what} {usual:,} and {10 * usual:,}: "
                f"{seconds[0]:.2f} and {seconds[1]:.2f} CPU seconds, "
                f"{least[1] / MIB:.0f} MiB {more[0]:+.0f} and {more[1]:+.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
