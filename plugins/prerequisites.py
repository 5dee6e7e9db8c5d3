"""What `make install` says of a chip's software. It runs before anything is installed.

python plugins/prerequisites.py system CHIP      fails if the chip cannot be used at all
python plugins/prerequisites.py libraries CHIP   lists the kernel libraries that are missing
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

CUDA = "https://developer.nvidia.com/cuda-downloads"
CANN = "https://www.hiascend.com/cann"
GCC = "https://gcc.gnu.org/install/"
# By import name. pip cannot bring them: most are built from source against the installed torch.
LIBRARIES = {
    "flash_mla": "FlashMLA",
    "deep_gemm": "DeepGEMM",
    "deep_ep": "DeepEP",
    "tile_kernels": "TileKernels",
    "deep_select": "DeepSelect",
}
HAVE_AN_ASCEND_EDITION = ("DeepGEMM", "DeepEP")


class Need(NamedTuple):
    name: str
    found: str | None
    least: str
    link: str
    essential: bool = False
    """Otherwise only the kernel libraries need it."""

    @property
    def met(self) -> bool:
        return self.found is not None and _numbers(self.found) >= _numbers(self.least)

    def __str__(self) -> str:
        if self.met:
            return f"ok: {self.name} {self.found}"
        who = "error: deepinfer needs" if self.essential else "warning: the kernel libraries need"
        wanted = f"{self.name} {self.least} or later" if self.least else self.name
        return f"{who} {wanted}, and found {self.found or 'none'}: {self.link}"


def needs(chip: str) -> Iterator[Need]:
    if chip == "nvidia":
        driver = _ask("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        # The first that runs CUDA 13, which PyTorch is built with.
        yield Need("NVIDIA's driver", _version(driver), "580", CUDA, essential=True)
        nvcc = Path(home, "bin/nvcc") if (home := os.environ.get("CUDA_HOME")) else "nvcc"
        yield Need("CUDA", _version(_ask(str(nvcc), "--version"), "release "), "13.1", CUDA)
    else:
        driver = _ask("npu-smi", "info")
        yield Need("Ascend's driver", _version(driver, "Version: *"), "", CANN, essential=True)
        if cann := _cann_version():
            yield Need("CANN", cann, "9.2", CANN)
        else:  # torch-npu would break `import torch`.
            yield Need("CANN, with its set_env.sh sourced", None, "", CANN, essential=True)
    compiler = _ask(os.environ.get("CXX", "g++"), "-dumpfullversion")
    yield Need("GCC", _version(compiler), "13", GCC)


def missing_libraries(chip: str) -> Iterator[str]:
    for module, name in LIBRARIES.items():
        if find_spec(module) is None:
            edition = "-Ascend" if chip == "ascend" and name in HAVE_AN_ASCEND_EDITION else ""
            yield f"  {name}{edition}: https://github.com/deepseek-ai/{name}{edition}#readme"


def _ask(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout


def _cann_version() -> str | None:
    home = os.environ.get("ASCEND_HOME_PATH")
    records = Path(home).rglob("ascend_*_install.info") if home else ()
    return next((_version(path.read_text(errors="replace"), "version=") for path in records), None)


def _version(text: str, after: str = "") -> str | None:
    found = re.search(after + r"(\d+(\.\d+)*)", text)
    return found[1] if found else None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def main(task: str, chip: str) -> int:
    if task == "system":
        found = list(needs(chip))
        print(*found, sep="\n")
        return int(any(need.essential and not need.met for need in found))
    if missing := list(missing_libraries(chip)):
        print("DeepSeek's kernel libraries are optional. Not installed:", *missing, sep="\n")
    return 0


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["system", "libraries"])
    parser.add_argument("chip", choices=["nvidia", "ascend"])
    sys.exit(main(**vars(parser.parse_args())))
