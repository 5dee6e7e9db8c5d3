"""A plugin with a CPU platform, `linked`, whose link to the host finds a missing wait.

A copy that has been queued may land at any time from its `after` event until it is waited for. So
here its target is spoiled at once, and is filled only by the wait. Every write to a slot, and
every product, is logged, to see that no copy could have begun while its slot was still in use.
"""

import mmap
from dataclasses import dataclass, field
from functools import partial

import torch

from deepinfer_core.api import HostLink, Memory, MovableExperts, Offer, hookimpl
from deepinfer_core.reference import ReferenceAttention, ReferenceGemm, ReferenceLayerOps
from tests.support.graphs import Replaying

SPOILED = 0xFF  # NaN, in every float type.


def place(tensor):
    return tensor.untyped_storage().data_ptr()


@dataclass
class Copy:
    pairs: list
    hidden_behind: int = 0
    """How many layers' experts ran while it was under way."""


@dataclass
class StrictLink(HostLink):
    clock: int = 0
    last_used: dict = field(default_factory=dict)
    pending: list = field(default_factory=list)
    landed: list = field(default_factory=list)
    gathered_rows: int = 0
    locked: set = field(default_factory=set)

    def allocate(self, nbytes):
        buffer = torch.frombuffer(mmap.mmap(-1, nbytes), dtype=torch.uint8)
        self.locked.add(place(buffer))
        return buffer

    def mark(self):
        return self.clock

    def copy(self, pairs, *, after):
        for out, source in pairs:
            assert place(source) in self.locked
            assert self.last_used.get(place(out), 0) <= after, "the slot may still be in use"
            out.fill_(SPOILED)
        self.pending.append(Copy(list(pairs)))
        return self.pending[-1]

    def wait(self, event):
        while any(copy is event for copy in self.pending):  # The stream keeps its order.
            self.landed.append(copy := self.pending.pop(0))
            for out, source in copy.pairs:
                out.copy_(source)

    def gather(self, out, source, wanted):
        self.use(out)
        assert out.shape == source.shape and wanted.shape == out.shape[:1]
        self.gathered_rows += int(wanted.sum()) * (place(source) in self.locked)
        out.copy_(source.masked_fill(wanted[:, None] == 0, SPOILED))

    def use(self, tensor):
        targets = {place(out) for copy in self.pending for out, _ in copy.pairs}
        assert place(tensor) not in targets, "a copy into this slot has not been waited for"
        self.clock += 1
        self.last_used[place(tensor)] = self.clock


class Linked(Replaying):
    tapes = False
    default_max_num_seqs, default_max_num_batched_tokens = 4, 256
    total = 1 << 28

    def __init__(self, settings):
        super().__init__(settings)
        self.host_link = StrictLink()

    def memory(self):
        return Memory(self.total, self.total)

    def download(self, tensors):
        # Among ranks, an exchange downloads its counts within the pass.
        assert self.ranks or not self.host_link.pending, "a copy has outlasted its pass"
        return super().download(tensors)


class WatchedGemm(ReferenceGemm):
    def __init__(self, target):
        super().__init__(target)
        self.link = target.platform.host_link

    def movable_experts(self, weights):
        experts = super().movable_experts(weights)

        def run(*inputs):
            self.link.use(experts.tensors[0])
            for copy in self.link.pending:
                copy.hidden_behind += 1
            return experts(*inputs)

        return MovableExperts(run, experts.tensors, experts.refresh)


@hookimpl
def deepinfer_platform(settings):
    yield Offer("linked", partial(Linked, settings), priority=-1)


def offer(backend, target):
    if isinstance(target.platform, Linked):
        target.platform.ranks = target.ranks
        build = partial(backend, target)
        features = {"packed_weights", *target.features}
        yield Offer(
            "linked", build, priority=99, batch_invariant=True, capturable=True, features=features
        )


@hookimpl
def deepinfer_attention(target):
    return offer(ReferenceAttention, target)


@hookimpl
def deepinfer_gemm(target):
    return offer(WatchedGemm, target)


@hookimpl
def deepinfer_layer_ops(target):
    return offer(ReferenceLayerOps, target)
