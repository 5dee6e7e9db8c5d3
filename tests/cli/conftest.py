import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from deepinfer_batch import provenance
from deepinfer_core.cli import main
from tests.cli.parrot import STARTUP, Parrot, identify_model


@pytest.fixture(autouse=True)
def always_bare(bare_environment):
    pass


@pytest.fixture
def parrots(monkeypatch):
    """Makes every command start a `Parrot`, and lists those that were started."""
    started = []

    def start_engine(settings):
        started.append(Parrot(settings))
        return started[-1]

    monkeypatch.setitem(sys.modules, STARTUP, SimpleNamespace(load_engine=start_engine))
    monkeypatch.setattr(provenance, "identify_model", identify_model)
    return started


@pytest.fixture
def cli(capfd):
    def run(*args):
        status = main([str(arg) for arg in args])
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def batch(cli):
    """Runs in.jsonl, first writing any rows to it, and adds the strictly parsed output by id."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    def run(rows=None, *flags):
        if rows is not None:
            Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        done = cli("batch", "-i", "in.jsonl", "-o", "out.jsonl", *flags)
        if done.status in (0, 1):
            lines = Path("out.jsonl").read_text().splitlines()
            parsed = [json.loads(line, parse_constant=refuse) for line in lines]
            done.rows = {row["custom_id"]: row for row in parsed}
            assert len(done.rows) == len({row["id"] for row in parsed}) == len(lines)
            done.bodies = {
                k: row["response"]["body"] for k, row in done.rows.items() if not row["error"]
            }
        return done

    return run
