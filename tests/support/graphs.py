"""A plugin with a CPU platform, `replaying`, whose graphs are as strict as a GPU's.

A capture records PyTorch's operations and leaves memory as it was. A replay runs just those, on
the same addresses and with the same host values, and no Python. What would wait for the device or
read the host's memory during a capture is an error.

The reference's experts and sparse attention do wait, and gloo is no operation. With those, a replay
calls the captured function again. As NCCL demands, a graph with exchanges in it must then be the
same capture on every rank.
"""

from dataclasses import replace
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from deepinfer_core.api import Offer, hookimpl
from deepinfer_core.api.settings import PluginSettings
from deepinfer_core.reference import (
    ReferenceAttention,
    ReferenceGemm,
    ReferenceLayerOps,
)
from deepinfer_core.reference.attention import ReferenceDenseAttention
from deepinfer_core.reference.platform import CpuPlatform
from deepinfer_core.registry import Registry

WAITS = {"tolist", "numpy", "item", "cpu", "nonzero", "unique", "bincount", "masked_select"}
WAITS |= {"__bool__", "__int__", "__float__", "__index__", "__array__", "tensor", "as_tensor"}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class NoWaits(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func.__name__ not in WAITS, f"{func.__name__} cannot be captured"
        if func.__name__ in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            assert not any(isinstance(index, list) for index in indices), "an index on the host"
            assert all(t.dtype != torch.bool for t in tensors_in(indices)), "a mask as an index"
        return func(*args, **kwargs or {})


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operation = partial(func, *args, **kwargs or {})
        if func._schema.is_mutable:
            target = (kwargs or {}).get("out", args[0])
            self.overwritten.append((target, target.clone()))
            self.operations.append((operation, []))
            return operation()
        result = operation()
        inputs = {t.untyped_storage().data_ptr() for t in tensors_in((args, kwargs))}
        outputs = tensors_in(result)
        if any(t.untyped_storage().data_ptr() not in inputs for t in outputs):  # It is no view.
            self.operations.append((operation, outputs))
        return result


def taped(work):
    with NoWaits(), Tape() as tape:
        result = work()
    for target, before in reversed(tape.overwritten):
        target.copy_(before)

    def replay():
        for operation, outputs in tape.operations:
            for output, value in zip(outputs, tensors_in(operation()), strict=False):
                output.copy_(value)
        return result

    return replay


def called_again(work):
    """Later graphs go on reading this one's first result, so it is overwritten."""
    results = []

    def replay():
        results.append(work())
        if len(results) > 1:
            _overwrite(results[0], results.pop())
        return results[0]

    return replay


def _overwrite(old, new):
    if isinstance(old, torch.Tensor):
        old.copy_(new)
    elif isinstance(old, list | tuple):
        for pair in zip(old, new, strict=True):
            _overwrite(*pair)
    elif hasattr(old, "__dataclass_fields__"):
        _overwrite(list(vars(old).values()), list(vars(new).values()))


class Replaying(CpuPlatform):
    supports_graphs = has_own_memory = True
    # Like a GPU, it has the engine measure its largest steps.
    default_kv_cache_tokens = None
    tapes, ranks, captures, capturing = True, None, 0, False

    def upload(self, tensor):
        assert not self.capturing
        return tensor.clone()

    def download(self, tensors):
        assert not self.capturing
        return super().download(tensors)

    def capture(self, work):
        self.capturing = True
        replay = taped(work) if self.tapes else called_again(work)
        self.capturing = False
        if not (self.ranks and self.ranks.same_shapes):
            return replay
        self.captures += 1
        number = torch.tensor(self.captures)

        def checked():
            assert (self.ranks.gather(number[None]) == number).all()
            return replay()

        return checked


class WholeTableAttention(ReferenceDenseAttention):
    """Each token reads its row's whole page table, so that no shape depends on a length."""

    captures_prompts = True

    def plan(self, batch):
        return batch

    def attend(self, queries, cache, plan):
        entries = cache[plan.page_table[plan.token_rows].long()].flatten(1, 2)
        positions = torch.arange(entries.shape[1])
        unseen = (positions > plan.positions[:, None]) | (positions >= plan.max_seq_len)
        if self.spec.window:
            unseen |= positions <= plan.positions[:, None] - self.spec.window
        keys, values = entries.masked_fill(unseen[:, :, None, None, None], 0).double().unbind(2)
        grouped = queries.double().unflatten(1, (self.spec.num_kv_heads, -1))
        scores = torch.einsum("thgd,tkhd->thgk", grouped, keys) * self.spec.scale
        weights = scores.masked_fill(unseen[:, None, None], -torch.inf).softmax(-1)
        return torch.einsum("thgk,tkhd->thgd", weights, values).flatten(1, 2).to(queries.dtype)


class Attention(ReferenceAttention):
    def dense(self, spec):
        return WholeTableAttention(spec, self.target)


@hookimpl
def deepinfer_platform(settings):
    yield Offer("replaying", partial(Replaying, settings), priority=-1)


def can_tape(target):
    return target.features - {"sliding_window"} == {"dense_attention"} and not target.ranks


def offer(kind, taped_backend, target):
    """Without tapes it has the backends of the plain CPU, and so the same bits."""
    if isinstance(platform := target.platform, Replaying):
        platform.tapes, platform.ranks = can_tape(target), target.ranks
        plain = replace(target, platform=CpuPlatform(target.settings))

        def build():
            if platform.tapes:
                return taped_backend(target)
            registry = Registry(PluginSettings(enabled=[]))
            return registry.choose(kind, target=plain, invariant=target.invariant).offer.build()

        promises = {"batch_invariant": True, "capturable": True, "features": target.features}
        yield Offer("replaying", build, priority=99, **promises)


@hookimpl
def deepinfer_attention(target):
    return offer("attention", Attention, target)


@hookimpl
def deepinfer_gemm(target):
    return offer("gemm", ReferenceGemm, target)


@hookimpl
def deepinfer_layer_ops(target):
    return offer("layer_ops", ReferenceLayerOps, target)
