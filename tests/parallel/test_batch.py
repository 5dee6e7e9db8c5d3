"""Batch files over several ranks."""

import json
import socket
import subprocess
import sys
from unittest import mock

import pytest

from deepinfer_core.cli import main
from deepinfer_core.cli.batch.job import Job

ROWS = 24
FLAGS = "--accelerator cpu --batch-invariant --max-num-seqs 2 --max-tokens 6 --seed 1".split()  # noqa: SIM905
FLAGS += ["--set", "plugins.enabled=[]", "--return-token-ids"]


@pytest.fixture
def arguments(tiny_moe, tmp_path):
    rows = [{"custom_id": str(row), "prompt": f"row {row}" * (1 + row % 3)} for row in range(ROWS)]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ["batch", "--model", str(tiny_moe), *FLAGS, "-i", str(source), "-o"]


def answers(path):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return sorted((row["custom_id"], str(row["response"]["body"]["choices"])) for row in rows)


def torchrun_nodes(count, command, **how):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={count}"]
    launcher += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    return [
        subprocess.Popen([*launcher, f"--node-rank={node}", *command], **how)
        for node in range(count)
    ]


def test_a_job_that_lost_a_rank_is_finished_by_two_torchrun_nodes(
    arguments, tmp_path, monkeypatch, capfd
):
    expected, output = tmp_path / "alone.jsonl", tmp_path / "out.jsonl"
    assert main([*arguments, str(expected)]) == 0
    command, finish = [*arguments, str(output), "--data-parallel-size", "2"], Job._finish

    def lose_a_rank(job, *result):
        finish(job, *result)
        job._engine._team._children[0].kill()

    with mock.patch.object(Job, "_finish", lose_a_rank):
        assert main(command) == 2
    assert "error: rank 1 was ended by SIGKILL" in capfd.readouterr().err
    assert 0 < len(answers(output)) < ROWS / 2

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    nodes = torchrun_nodes(2, ["-m", "deepinfer_core", *command])
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert answers(output) == answers(expected)
