"""The CPU."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from deepinfer_core.api import Memory, Platform, Settings
from deepinfer_core.reference.host import host_memory


class CpuPlatform(Platform):
    # Few CPUs multiply bfloat16 as fast as float32.
    default_dtype = "float32"
    default_max_num_seqs = 64
    default_max_num_batched_tokens = 1024
    default_kv_cache_tokens = 16_384
    has_own_memory = False

    def __init__(self, settings: Settings) -> None:
        self.device = torch.device("cpu")
        self._one_thread = settings.batch_invariant
        threads = 1 if self._one_thread else torch.get_num_threads()
        self.description = f"{_kind_of_cpu()}, threads: {threads}"

    def memory(self) -> Memory:
        return host_memory()

    @contextmanager
    def activate(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        if not self._one_thread or threads == 1:
            yield
            return
        # How a reduction is split between threads depends on the size of the batch.
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def _kind_of_cpu() -> str:
    """CPUs round by their instructions, and invariant mode shares state only under one name."""
    features = torch.cpu.get_capabilities()
    narrow = sorted(name for name, present in features.items() if present and "bf16" in name)
    instructions = ", ".join([torch.backends.cpu.get_cpu_capability(), *narrow])
    return f"{features.get('cpu_name') or platform.machine()} CPU ({instructions})"
