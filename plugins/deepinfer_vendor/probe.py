"""Which chip this is, and whether a library has what we call.

The builds for NVIDIA and for Ascend, and several forks, share their import names. So a library
counts as present only if it has each symbol that an adapter uses.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from enum import StrEnum
from importlib import import_module
from operator import attrgetter
from pathlib import Path

from deepinfer_core.api import Platform

RDMA_DEVICES = Path("/sys/class/infiniband")


class Chip(StrEnum):
    HOPPER = "Hopper"
    SM100 = "SM100"
    ASCEND = "Ascend 950"


def identify(platform: Platform) -> Chip | None:
    import torch

    if platform.device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(platform.device)
        return {9: Chip.HOPPER, 10: Chip.SM100}.get(major)
    return Chip.ASCEND if platform.device.type == "npu" and "950" in platform.description else None


def nccl_version() -> tuple[int, int, int] | None:
    """Ask the library that is loaded. PyTorch reports the one that it was built against."""
    code = ctypes.c_int()
    try:
        ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(code))
    except OSError:
        return None
    return code.value // 10_000, code.value // 100 % 100, code.value % 100


def has_rdma() -> bool:
    return any(RDMA_DEVICES.glob("*"))


def why_missing(symbols: Iterable[str]) -> str | None:
    """Each symbol is a dotted path that begins with its library's import name."""
    for symbol in symbols:
        library, _, path = symbol.partition(".")
        try:
            module = import_module(library)
        except Exception as error:  # A build for another driver or torch fails in many ways.
            if isinstance(error, ModuleNotFoundError) and error.name == library:
                return f"{library} is not installed"
            return f"{library} does not import ({type(error).__name__}: {error})"
        try:
            attrgetter(path)(module)
        except AttributeError:
            return f"this {library} has no {path}, so it is another release or a fork"
    return None
