"""A plugin with a CPU platform that takes the engine's path for graphs.

A replay calls the function that was captured, with whatever that had closed over. As NCCL demands,
a graph with exchanges in it must be the same capture on every rank.
"""

from functools import partial

import torch

from deepinfer_core.api import Offer, hookimpl
from deepinfer_core.reference import ReferenceAttention, ReferenceGemm, ReferenceLayerOps
from deepinfer_core.reference.platform import CpuPlatform


class Replaying(CpuPlatform):
    supports_graphs = True
    default_kv_cache_tokens = None
    ranks, captures = None, 0

    def capture(self, work):
        if not (self.ranks and self.ranks.same_shapes):
            return self._in_place(work)
        self.captures += 1
        number, replay = torch.tensor(self.captures), self._in_place(work)

        def checked():
            assert (self.ranks.gather(number[None]) == number).all()
            return replay()

        return checked

    def _in_place(self, work):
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


@hookimpl
def deepinfer_platform(settings):
    yield Offer("replaying", partial(Replaying, settings), priority=-1)


def offer(backend, target):
    if isinstance(target.platform, Replaying):
        target.platform.ranks = target.ranks
        build = partial(backend, target)
        yield Offer("replaying", build, priority=99, batch_invariant=True, capturable=True)


@hookimpl
def deepinfer_attention(target):
    return offer(ReferenceAttention, target)


@hookimpl
def deepinfer_gemm(target):
    return offer(ReferenceGemm, target)


@hookimpl
def deepinfer_layer_ops(target):
    return offer(ReferenceLayerOps, target)
