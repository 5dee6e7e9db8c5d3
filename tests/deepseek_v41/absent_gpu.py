"""A GPU that has a size and computes nothing, so that start-up can plan for a model of any size.

Its tensors are on PyTorch's meta device, and every allocation is counted until it is freed.
"""

import weakref
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton import KernelInterface

from deepinfer_core.api import Memory, Offer, Platform, Ranks, Weight, hookimpl
from deepinfer_core.engine.model_runner import ModelRunner
from deepinfer_core.loader.dummy import DummyWeights
from deepinfer_nvidia.csrc.fp8_weights import pack
from deepinfer_nvidia.cuda import CudaPlatform

# CUDA's context, the kernels' code and NCCL's buffers.
DRIVER_BYTES = 3e9


class Allocator(TorchDispatchMode):
    def __init__(self, room):
        super().__init__()
        self.room, self.used, self.peak = room, 0, 0
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if storage not in self._storages:
            self._storages.add(storage)
            self._add(size := -(-storage.nbytes() // 512) * 512)
            weakref.finalize(storage, self._add, -size)
            if self.used > self.room:
                raise torch.OutOfMemoryError

    def _add(self, size):
        self.used += size
        self.peak = max(self.peak, self.used)


class AbsentGpu(Platform):
    total = None
    default_max_num_seqs = CudaPlatform.default_max_num_seqs
    default_max_num_batched_tokens = CudaPlatform.default_max_num_batched_tokens
    supports_graphs = True

    def __init__(self):
        self.device, self.description = torch.device("meta"), "a GPU"
        self.allocator = Allocator(self.total - DRIVER_BYTES)
        self.peaks = []
        """What each measured piece of work took."""

    def activate(self):
        return self.allocator

    def memory(self):
        return Memory(self.total, int(self.allocator.room - self.allocator.used))

    def peak_memory(self, work):
        self.allocator.peak = before = self.allocator.used
        work()
        self.peaks.append(self.allocator.peak - before)
        return self.peaks[-1]

    def download(self, tensors):
        return lambda: [torch.zeros_like(t, device="cpu") if t.is_meta else t for t in tensors]


@contextmanager
def idle_kernels():
    """No kernel is launched and no weight is filled in. The products are those of Hopper."""
    sample = ModelRunner.sample_tokens

    def idle(*_):
        return SimpleNamespace(launch=lambda *_, **__: None)

    with (
        patch.object(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None),
        patch.object(DummyWeights, "_fill", lambda *_: None),
        patch("deepinfer_v41.rope._table", lambda f, n: torch.empty(n, 2 * len(f))),
        # The draws are made, but there are no values to wait for.
        patch.object(ModelRunner, "sample_tokens", lambda *args: sample(*args) and tuple),
        patch("deepinfer_nvidia.fp8.is_hopper", lambda _: True),
        patch.multiple("deepinfer_nvidia.csrc.fp8_matmul", module=idle, tensor_map=lambda *_: None),
        patch("deepinfer_nvidia.csrc.fp8_rows.module", idle),
        # Its scratch is bounded, and going through every chunk would take minutes.
        patch("deepinfer_nvidia.csrc.fp8_weights.pack", _packed),
    ):
        yield


def _packed(weight, matrices, *, gated):
    """Each shape of matrix is packed only once."""
    codes = weight.data.flatten(0, -2)
    rows, columns = len(codes) // matrices, weight.shape[1]
    _, *shape = _packed_shape(weight.format, rows, columns, gated)
    return codes.new_empty(matrices, *shape)


@cache
def _packed_shape(format, rows, columns, gated):
    codes = torch.empty(
        rows, columns // (1 if format == "fp8" else 2), dtype=torch.uint8, device="meta"
    )
    scales = codes.new_empty(-(-rows // 32) if format == "fp8" else rows, columns // 32)
    return pack(Weight(codes, format, scales), 1, gated=gated).shape


class OtherRanks(Ranks):
    """Each has as many picks as this rank, the first, and sends it this share of them."""

    direct, rank = True, 0

    def __init__(self, size, share):
        self.size, self.share = size, share
        self.picks = self.most_received = 0

    def exchange(self, rows, sent=(), received=()):
        if rows.dtype != torch.int64:
            return lambda: rows.new_empty(sum(received) if received else len(rows), *rows.shape[1:])
        here = int(self.picks * self.share)
        others = [len(part) for part in torch.empty(self.picks - here).tensor_split(self.size - 1)]
        self.most_received = max(self.most_received, here * self.size)
        return lambda: torch.tensor([[here, *others]] * self.size)


@hookimpl
def deepinfer_platform():
    yield Offer("absent_gpu", AbsentGpu)
