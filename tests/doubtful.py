"""A plugin whose backends are the reference's, unproven, and wrong in the way that FAULT names."""

import os
from dataclasses import replace

import torch

from deepinfer_core import reference
from deepinfer_core.api import Offer, hookimpl


def has(fault):
    return os.environ.get("FAULT") == fault


class Gemm(reference.ReferenceGemm):
    def linear(self, weight, **options):
        run = super().linear(weight, **options)
        # The width of the tiny models' attention output, which no suite has by itself.
        if has("one width") and weight.data.shape[1] == 192:
            return lambda x: run(x) * 1.05
        if has("scales") and weight.format == "fp4":
            return super().linear(replace(weight, scales=weight.scales.flip(0)), **options)
        if has("crash"):
            return lambda x: run(x.T)
        return run


class Dispatch(reference.LocalDispatch):
    def combine(self, outputs, shared):
        return super().combine(outputs[:, 1:] if has("lost slot") else outputs, shared)


class Attention(reference.ReferenceAttention):
    def dense(self, spec):
        return super().dense(replace(spec, scale=1) if has("scale") else spec)

    def sparse(self, spec):
        return super().sparse(replace(spec, window=spec.window + has("window")))


class LayerOps(reference.ReferenceLayerOps):
    def rms_norm(self, x, gain, eps):
        return super().rms_norm(x, gain * torch.nan if has("nan") else gain, eps)

    def hyper_connection(self, spec):
        return super().hyper_connection(replace(spec, iterations=1) if has("sinkhorn") else spec)


class Sampler(reference.ReferenceSampler):
    def draw(self, logits, draws):
        table = replace(draws.table, stream=draws.table.stream + has("noise"))
        return super().draw(logits, replace(draws, table=table))


def offer(backend, *arguments):
    yield Offer("doubtful", lambda: backend(*arguments), priority=99, proven=False)


@hookimpl
def deepinfer_attention(target):
    return offer(Attention, target)


@hookimpl
def deepinfer_gemm(target):
    return offer(Gemm, target)


@hookimpl
def deepinfer_dispatch():
    return offer(Dispatch)


@hookimpl
def deepinfer_layer_ops(target):
    return offer(LayerOps, target)


@hookimpl
def deepinfer_sampler():
    return offer(Sampler)
