"""`make install` for a chip, in a copy of the Makefile's world where every tool is a script."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TOOLS = {
    "nvidia-smi": "580.65.06",
    "nvcc": "Copyright (c) 2005-2026\nCuda compilation tools, release 13.2, V13.2.51",
    "npu-smi": "| npu-smi 25.5.0      Version: 25.5.0 |",
    "g++": "13.3.0",
}

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


@pytest.fixture
def install(tmp_path):
    """Return a function that gives make's status, its output, and the commands that it ran."""
    folder, log = tmp_path / ".venv/bin", tmp_path / "log"
    for made in (folder, tmp_path / "plugins", tmp_path / "cann/x86_64-linux"):
        made.mkdir(parents=True)
    for name in ("Makefile", "requirements-dev.txt", "plugins/prerequisites.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    for name in ("grep", "touch", "test", "echo"):
        (folder / name).symlink_to(shutil.which(name))
    (tmp_path / "plugins/deep_gemm.py").touch()  # Beside the script, so it counts as installed.

    def run(chip, cann="9.2.0", **changes):
        scripts = {name: f"echo '{text}'" for name, text in (TOOLS | changes).items() if text}
        scripts |= {name: f'echo {name} "$@" >> {log}' for name in ("pip", "deepinfer")}
        scripts |= dict.fromkeys(("python", "python3"), f'exec {sys.executable} -S "$@"')
        for name, script in scripts.items():
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)
        log.write_text("")
        environment = {"PATH": str(folder), "DEEPINFER_ACCELERATOR": chip}
        if cann:
            record = tmp_path / "cann/x86_64-linux/ascend_toolkit_install.info"
            record.write_text(f"package_name=Ascend-cann-toolkit\nversion={cann}\n")
            environment["ASCEND_HOME_PATH"] = str(tmp_path / "cann")
        command = [shutil.which("make"), "install"]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return done.returncode, done.stdout, log.read_text()

    return run


@pytest.mark.parametrize(
    ("chip", "toolkit", "torch", "library"),
    [("nvidia", "CUDA 13.2", "", "DeepEP"), ("ascend", "CANN 9.2.0", "+cpu", "DeepEP-Ascend")],
)
def test_it_installs_the_extra_and_links_what_is_missing(install, chip, toolkit, torch, library):
    status, output, ran = install(chip)
    assert status == 0 and f"ok: {toolkit}" in output and "warning" not in output
    assert f"{torch} -e .[{chip}]" in ran and ran.endswith("dev.txt\ndeepinfer plugins\n")
    assert ("+cpu" in ran) == bool(torch)
    assert f"/deepseek-ai/{library}#" in output and "DeepGEMM" not in output

    status, output, ran = install(chip)
    assert status == 0 and "pip" not in ran and "FlashMLA" in output


@pytest.mark.parametrize(
    ("chip", "changes", "line"),
    [
        ("nvidia", {"nvidia-smi": None}, "error: deepinfer needs NVIDIA's driver"),
        ("nvidia", {"nvidia-smi": "570.1"}, "error: deepinfer needs NVIDIA's driver 580"),
        ("nvidia", {"nvcc": "release 12.9"}, "warning: the kernel libraries need CUDA 13.1"),
        ("nvidia", {"g++": "9.4.0"}, "warning: the kernel libraries need GCC 13"),
        ("ascend", {"npu-smi": None}, "error: deepinfer needs Ascend's driver"),
        ("ascend", {"cann": None}, "error: deepinfer needs CANN"),
        ("ascend", {"cann": "9.1.0"}, "warning: the kernel libraries need CANN 9.2"),
    ],
)
def test_it_stops_before_installing_only_if_the_chip_is_unusable(install, chip, changes, line):
    status, output, ran = install(chip, **changes)
    assert line in output
    assert (status != 0) == (not ran) == line.startswith("error")


@pytest.mark.parametrize("chip", ["", "cpu"])
def test_without_a_chip_nothing_is_checked(install, chip):
    status, output, ran = install(chip, **dict.fromkeys(TOOLS))
    assert status == 0 and "-r requirements-dev.txt" in ran and "prerequisites" not in output
