"""A feature that a backend lacks falls to the next backend, for that operation alone."""

import logging
from types import SimpleNamespace

import pytest
import torch

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import MlpWeights, Offer, Settings, StartupError, Weight, hookimpl
from deepinfer_core.engine.startup.backend_choice import choose_backend
from deepinfer_core.engine.startup.resolver import Resolver, build_backends
from deepinfer_core.reference import ReferenceAttention, ReferenceGemm, ReferenceLayerOps

# This module is its own plugin. The fixture `chip` fills this in.
CHIP = SimpleNamespace()
DENSE = frozenset({"dense_attention"})


class DenseGemm(ReferenceGemm):
    def linear(self, weight, **options):
        CHIP.calls.add("linear")
        assert weight.format == "plain"
        return super().linear(weight, **options)

    def mlp(self, weights):
        CHIP.calls.add("mlp")
        return super().mlp(weights)

    experts = movable_experts = block_diagonal = None


class DenseOps(ReferenceLayerOps):
    def rms_norm(self, *arguments):
        CHIP.calls.add("rms_norm")
        return super().rms_norm(*arguments)

    route = None


class NovelOps(ReferenceLayerOps):
    def novelty(self):
        return "novel"


class OlderAttention(ReferenceAttention):
    delta_rule = None


@hookimpl
def deepinfer_attention(target):
    if CHIP.attends:
        yield Offer("chip", lambda: OlderAttention(target), priority=9)


@hookimpl
def deepinfer_gemm(target):
    promises = {"batch_invariant": True, "capturable": True}
    yield Offer("chip", lambda: DenseGemm(target), priority=9, features=DENSE, **promises)


@hookimpl
def deepinfer_layer_ops(target):
    yield Offer("chip", lambda: DenseOps(target), priority=9, features=DENSE, batch_invariant=True)
    novel = frozenset({"novelty"})
    yield Offer("novel", lambda: NovelOps(target), priority=1, features=novel, proven=False)


@pytest.fixture(autouse=True)
def chip(install_plugin, monkeypatch):
    monkeypatch.setattr("deepinfer_cpu.library.lanes", lambda: 0)  # Any CPU then has the same.
    install_plugin("chip", "tests.test_fallback")
    CHIP.calls, CHIP.attends = set(), False
    return CHIP


def choose(*features, device="cpu", **settings):
    resolver = Resolver(Settings(accelerator="cpu", plugins={"enabled": ["chip"]}, **settings))
    resolver.platform = SimpleNamespace(device=torch.device(device), default_dtype="float32")
    target = resolver.target(DENSE | set(features))
    kinds = "gemm", "layer_ops"
    return {kind: choose_backend(resolver.registry, kind, target)[-1] for kind in kinds}


def backends_for(*features):
    resolver = Resolver(Settings(accelerator="cpu", plugins={"enabled": ["chip"]}))
    return build_backends(resolver.backend_choices(resolver.target(DENSE | set(features))))


def test_a_model_runs_on_both_and_start_up_says_so(chip, tiny_moe, caplog):
    def answer(*plugins):
        settings = {"accelerator": "cpu", "max_num_seqs": 2, "batch_invariant": True}
        with LLM(tiny_moe, plugins={"enabled": plugins}, **settings) as llm:
            return llm.generate("Hi", SamplingParams(max_tokens=5, temperature=0))[0].outputs[0]

    with caplog.at_level(logging.WARNING):
        mixed = answer("chip")
    assert chip.calls == {"linear", "rms_norm"}
    assert "the gemm backend leaves experts to onednn" in caplog.text
    assert "the layer_ops backend leaves experts to reference" in caplog.text
    usual = answer()
    assert mixed.token_ids == usual.token_ids
    assert mixed.token_logprobs == pytest.approx(usual.token_logprobs, abs=1e-4)


def test_a_product_goes_by_what_its_weights_need(chip):
    gemm = backends_for("quantized_weights", "swiglu_limit", "block_diagonal").gemm
    plain = Weight(torch.ones(64, 64))
    fp8 = Weight(torch.zeros(64, 64, dtype=torch.uint8), "fp8", torch.zeros(2, 2).byte())
    gemm.linear(fp8)
    gemm.mlp(MlpWeights(plain, Weight(torch.ones(64, 32)), limit=1))
    assert not chip.calls
    out = gemm.attention_output(plain, 2, plain)(torch.ones(1, 128))
    assert chip.calls == {"linear"} and out.unique().tolist() == [64 * 64]
    gemm.mlp(MlpWeights(plain, Weight(torch.ones(64, 32))))
    assert chip.calls == {"linear", "mlp"}


def test_the_backends_promise_together_only_what_each_does():
    alone, helped = choose()["gemm"], choose("experts", backends={"gemm": "chip"})["gemm"]
    assert alone.offer.capturable and not alone.fallbacks
    assert helped.chosen == "chip" and not helped.offer.capturable
    assert helped.passed_over[helped.fallbacks["experts"]] == "does experts, which chip lacks"


def test_a_feature_that_only_a_plugin_knows_concerns_only_those_who_declare_it():
    found = choose("novelty")
    assert (found["gemm"].chosen, found["gemm"].fallbacks) == ("chip", {})
    assert found["layer_ops"].fallbacks == {"novelty": "novel"}
    assert not found["layer_ops"].offer.proven
    ops = backends_for("novelty").layer_ops
    assert ops.novelty() == "novel" and isinstance(ops.rms_norm.__self__, DenseOps)


def test_invariant_mode_takes_no_fallback_that_would_break_it():
    assert choose("experts", device="meta")["gemm"].fallbacks == {"experts": "reference"}
    with pytest.raises(StartupError, match=r"'chip' has no experts.*reference: is not batch-inv"):
        choose("experts", device="meta", batch_invariant=True)


def test_the_delta_rule_falls_to_the_reference_unless_a_backend_lists_it():
    CHIP.attends = True
    attention = backends_for("delta_rule").attention
    assert type(attention.dense.__self__) is OlderAttention
    assert type(attention.delta_rule.__self__) is ReferenceAttention
