"""In bfloat16 with every quantiser, against DeepSeek's reference algorithm."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import softplus

from deepinfer_v41.formats import Scaled
from deepinfer_v41.step import Step
from tests.deepseek_v41.support import CASES, TOLERANCE, OneSequence, by_hand, golden, prompt


def median_error(found, expected):
    expected = expected.float()
    return ((found.cpu().float() - expected).norm(dim=1) / expected.norm(dim=1)).median()


def attention_errors(model):
    trace = golden("trace_native")
    batch = OneSequence(model).batch(CASES["len33"]["prompt_ids"])
    step = Step(batch, model.attention, model.replay, model.platform)
    errors = []
    for index, layer in enumerate(model.layers):
        x = trace[f"layers.{index}.attn_in"].to(model.platform.device)
        layer.attention.compress(x, step)
        errors.append(median_error(layer.attention(x, step), trace[f"layers.{index}.attn_out"]))
    return torch.stack(errors)


def test_each_attention_sublayer(accelerator):
    with by_hand(accelerator=accelerator) as model:
        assert attention_errors(model).max() < TOLERANCE["native_sublayer"]["attn_median_row_rel"]


def test_the_september_release_leaves_the_attention_output_unquantised(accelerator):
    with by_hand(accelerator=accelerator, quantize_attention_output=False) as model:
        errors = attention_errors(model)
    # It differs from the later release by one FP8 rounding, and by no more.
    assert TOLERANCE["native_sublayer"]["attn_median_row_rel"] < errors.max() < 0.06


def test_each_mixture_of_experts(accelerator):
    trace = golden("trace_native")
    with by_hand(accelerator=accelerator) as model:
        for index, layer in enumerate(model.layers):
            x = trace[f"layers.{index}.ffn_in"].to(model.platform.device)
            error = median_error(layer.experts(x, None), trace[f"layers.{index}.ffn_out"])
            assert error < TOLERANCE["native_sublayer"]["ffn_median_row_rel"]


def logits_of(model, name):
    """Feed the reference's own tokens, since a flipped near-tie would lead elsewhere."""
    given = prompt(name)
    ids = [*given.token_ids, *CASES[name]["native"]["greedy_ids"][:-1]]
    logits = OneSequence(model).logits(ids, media=given.media)[-20:]
    assert logits.dtype == torch.float32 and (logits != logits.bfloat16()).float().mean() > 0.9
    return logits


def check(logits, name, limits):
    difference = logits - golden("expected_native")[f"{name}.logits"]
    assert difference.square().mean().sqrt() < limits["case_rms"], name
    assert difference.abs().max() < limits["logits_max_abs"], name


def test_logits(accelerator):
    agreeing = []
    with by_hand(accelerator=accelerator) as model:
        for name, case in CASES.items():
            logits = logits_of(model, name)
            check(logits, name, TOLERANCE["native"])
            agreeing.append(logits.argmax(1) == torch.tensor(case["native"]["greedy_ids"]))
    assert torch.cat(agreeing).float().mean() >= TOLERANCE["native"]["overall_top1_agreement"]


@pytest.mark.slow
def test_logits_given_the_references_choices(accelerator, monkeypatch):
    def route(x, router, top_k, biases, is_media, *, scale):
        ids = next(experts).int().to(x.device)
        scores = softplus(router(x)).sqrt().gather(1, ids.long())
        return ids, scale * scores / scores.sum(1, keepdim=True)

    def select(*args, **kwargs):
        own = choose(*args, **kwargs)
        return replace(own, entries=next(entries).to(own.entries))

    with by_hand(accelerator=accelerator) as model:
        choose = model.attention.kernels.select
        monkeypatch.setattr(model._context.backends.layer_ops, "route_tokens_biased", route)
        monkeypatch.setattr(model.attention.kernels, "select", select)
        for name in CASES:
            experts = iter(golden("expected_native")[f"{name}.expert_ids"])
            entries = iter(golden("expected_native")[f"{name}.index_topk"])
            check(logits_of(model, name), name, TOLERANCE["native_forced"])
            assert not [*experts, *entries]


@pytest.mark.parametrize(
    ("stored", "format"), [("fp8", "fp8"), ("fp4_e8m0", "fp4"), ("fp4_e4m3", "fp4_e4m3")]
)
def test_quantisers_bit_for_bit(accelerator, stored, format):
    expected = golden("quant")
    with by_hand(accelerator=accelerator) as model:
        ops = model._context.backends.layer_ops
        codes, scales = ops.quantize(expected["input"].to(model.platform.device), format)
    assert torch.equal(codes.cpu(), expected[f"{stored}.codes"])
    assert torch.equal(scales.cpu(), expected[f"{stored}.scales"])


def test_weights_have_a_scale_for_each_32_by_32_tile_or_run_of_32():
    with by_hand(dtype="float32") as model:
        for name, format in [("layers.0.attn.wq_a", "fp8"), ("layers.0.ffn.experts.0.w2", "fp4")]:
            expected = golden("quant")[f"weights.{name}"].float()
            weight = Scaled(format).load([name], model._context.weights, torch.float32)
            assert torch.equal(weight.data, expected)


def test_engram_rows_bit_for_bit(accelerator):
    with by_hand(accelerator=accelerator) as model:
        for name in ["len1", "len5", "len33", "len127", "image"]:
            given = prompt(name)
            batch = OneSequence(model).batch(given.token_ids, media=given.media)
            rows = torch.stack([layer.table.hash(batch) for layer in model.engrams.values()], 1)
            assert torch.equal(rows.cpu(), golden("engram")[f"{name}.hash_ids"].long())
