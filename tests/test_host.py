"""The host's memory is the least that the machine and the process's control groups allow."""

from types import SimpleNamespace

import pytest

from deepinfer_core.api import Memory
from deepinfer_core.reference import host

V2 = "memory.max", "memory.current", ""
V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"


@pytest.mark.parametrize(
    ("membership", "groups", "expected"),
    [
        ("0::/", {}, (1000, 900)),
        ("0::/", {"": (V2, "max", 500, 0)}, (1000, 900)),
        ("0::/", {"": (V2, 400, 300, 120)}, (400, 340)),
        ("0::/slurm/job/step", {"slurm/job/step": (V2, 200, 50, 0)}, (200, 150)),
        ("0::/job/step", {"job": (V2, 300, 250, 0), "job/step": (V2, 200, 50, 0)}, (200, 50)),
        ("0::/job", {"other": (V2, 10, 0, 0)}, (1000, 900)),
        ("5:cpu:/\n4:memory:/job\n0::/", {"memory/job": (V1, 300, 100, 10)}, (300, 220)),
        ("4:memory:/docker/abc", {"memory": (V1, 300, 100, 0)}, (300, 200)),
        ("4:memory:/", {"memory": (V1, 2**63 - 4096, 100, 0)}, (1000, 900)),
    ],
)
def test_limits(tmp_path, monkeypatch, membership, groups, expected):
    (tmp_path / "cgroup").write_text(membership)
    for name, ((limit_file, usage_file, prefix), limit, usage, cached) in groups.items():
        (folder := tmp_path / name).mkdir(parents=True, exist_ok=True)
        (folder / limit_file).write_text(f"{limit}\n")
        (folder / usage_file).write_text(f"{usage}\n")
        counters = f"shmem 7\n{prefix}active_file {cached}\n{prefix}inactive_file {cached}\n"
        (folder / "memory.stat").write_text(counters)
    monkeypatch.setattr(host, "MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1000, available=900))
    assert host.host_memory() == Memory(*expected)
