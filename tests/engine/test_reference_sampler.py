"""The reference sampler, which every other is held to, against plain Python."""

import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from deepinfer_core.api import Draws, SamplingNeeds, SamplingTable
from deepinfer_core.reference import ReferenceSampler
from deepinfer_core.reference.noise import gumbel

VOCAB, HISTORY, ENTRIES = 7, 6, 2
GOLDEN, WORD = 0x9E3779B97F4A7C15, 2**64


def mix(z):
    z %= WORD
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % WORD
    z = (z ^ z >> 27) * 0x94D049BB133111EB % WORD
    return z ^ z >> 31


def naive_noise(stream, position, token):
    bits = mix(mix(stream + position * GOLDEN) + token * GOLDEN)
    return -math.log(-math.log1p(-((bits >> 1) + 0.5) / 2**63))


def naive_draw(row):
    """Logits and penalties are multiples of 1/8, so float32 has them exactly, ties included."""
    before = row["history"][: row["position"]]
    logits = {}
    for token, logit in enumerate(row["logits"]):
        if token in before:
            logit *= row["repetition_penalty"] ** (-1 if logit > 0 else 1)
        count = before[row["prompt_length"] :].count(token)
        logit -= row["frequency_penalty"] * count + row["presence_penalty"] * (count > 0)
        allowed = row["mask"] >> token & 1
        if token in row["bias_ids"][: row["bias_count"]]:
            entry = row["bias_ids"].index(token)
            logit += row["bias_values"][entry]
            allowed &= row["position"] >= row["banned_until"][entry]
        if allowed:
            logits[token] = logit
    assume(logits)
    ranked = sorted(logits, key=lambda token: -logits[token])[: row["top_k"]]
    if row["temperature"] == 0:
        return ranked[0]

    scaled = {token: (logits[token] - logits[ranked[0]]) / row["temperature"] for token in ranked}
    masses = [math.exp(value) for value in scaled.values()]
    kept = ranked[:1] + [
        token
        for rank, token in enumerate(ranked)
        if (row["top_p"] == 1 or sum(masses[:rank]) < row["top_p"] * sum(masses))
        and masses[rank] >= row["min_p"]
    ]
    return max(kept, key=lambda t: scaled[t] + naive_noise(row["stream"], row["position"], t))


def exactly(count, items, **options):
    return st.lists(items, min_size=count, max_size=count, **options)


EIGHTHS = st.integers(-16, 16).map(lambda count: count / 8)
ROWS = st.fixed_dictionaries(
    {
        "logits": exactly(VOCAB, EIGHTHS),
        "history": exactly(HISTORY, st.integers(-2, VOCAB - 1)),
        "position": st.integers(1, HISTORY),
        "mask": st.just(-1) | st.integers(1, 2**VOCAB - 1),
        "stream": st.integers(-(2**63), 2**63 - 1),
        "prompt_length": st.integers(1, 4),
        "top_k": st.just(VOCAB) | st.integers(1, VOCAB),
        "temperature": st.sampled_from([1.0, 0.0, 1e-6, 0.5, 4.0]),
        "top_p": st.sampled_from([1.0, 0.0, 0.37, 0.83]),
        "min_p": st.sampled_from([0.0, 0.3, 1.0]),
        "presence_penalty": EIGHTHS,
        "frequency_penalty": EIGHTHS,
        "repetition_penalty": st.sampled_from([1.0, 0.5, 2.0]),
        "bias_count": st.integers(0, ENTRIES),
        "bias_ids": exactly(ENTRIES, st.integers(0, VOCAB - 1), unique=True),
        "bias_values": exactly(ENTRIES, EIGHTHS),
        "banned_until": exactly(ENTRIES, st.integers(0, HISTORY)),
    }
)


@settings(max_examples=250)
@given(st.lists(ROWS, min_size=1, max_size=4))
def test_each_row_draws_what_plain_python_does(rows):
    # Under many streams, so that a token at the edge of what is kept gets its turn to win.
    rows = [row | {"stream": row["stream"] ^ bits} for row in rows for bits in range(24)]
    columns = {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}
    logits, history, positions, masks = map(columns.pop, ("logits", "history", "position", "mask"))
    order = torch.arange(len(rows)).flip(0)
    draws = Draws(
        rows=order,
        positions=positions[order],
        table=SamplingTable(**columns),
        history=history.int(),
        needs=SamplingNeeds(penalties=True, bias=True, truncation=True, noise=True),
        masks=masks[order, None].int(),
    )
    expected = [naive_draw(row) for row in reversed(rows)]
    assert ReferenceSampler().draw(logits[order], draws).tolist() == expected


@given(exactly(VOCAB, EIGHTHS), st.integers(0, VOCAB - 1), st.integers(0, VOCAB))
def test_scores_are_the_log_softmax_with_ties_to_the_lowest_id(logits, token, top_k):
    scores = ReferenceSampler().score(torch.tensor([logits]), torch.tensor([token]), top_k)
    normalizer = math.log(sum(map(math.exp, logits)))
    ranked = sorted(range(VOCAB), key=lambda each: -logits[each])[:top_k]
    assert scores.top_ids.tolist() == [ranked]
    expected = [logits[each] - normalizer for each in (token, *ranked)]
    assert [scores.chosen.item(), *scores.top[0].tolist()] == pytest.approx(expected, abs=1e-5)


def test_the_noise_has_a_gumbel_tail():
    noise = gumbel(torch.arange(32), torch.full((32,), 9), 129_280)
    assert noise.isfinite().all()
    for threshold in (-2, 0, 3, 6, 9, 11):
        chance = -math.expm1(-math.exp(-threshold))
        mean = noise.numel() * chance
        assert abs((noise > threshold).sum() - mean) < 4 * math.sqrt(mean * (1 - chance))


def unmix(z):
    z ^= z >> 31 ^ z >> 62
    z = z * pow(0x94D049BB133111EB, -1, WORD) % WORD
    z ^= z >> 27 ^ z >> 54
    z = z * pow(0xBF58476D1CE4E5B9, -1, WORD) % WORD
    return z ^ z >> 30 ^ z >> 60


@pytest.mark.parametrize("exponent", [1, 10, 25, 40, 60])
def test_the_noise_is_precise_where_24_bit_uniforms_end(exponent):
    """Runs the hash backwards, to find the stream whose first uniform is 2 ** -exponent."""
    stream = (unmix(unmix(WORD >> exponent)) + 2**63) % WORD - 2**63
    noise = gumbel(torch.tensor([stream]), torch.tensor([0]), 1).item()
    assert noise == pytest.approx(naive_noise(stream, 0, 0), rel=1e-6)
    assert noise == pytest.approx(exponent * math.log(2), abs=0.35)


def test_the_noise_is_finite_at_both_ends():
    streams = [(unmix(unmix(bits)) + 2**63) % WORD - 2**63 for bits in (0, WORD - 1)]
    highest, lowest = gumbel(torch.tensor(streams), torch.tensor([0, 0]), 1).flatten().tolist()
    assert 44 < highest < 45 and -3 < lowest < -2.8
