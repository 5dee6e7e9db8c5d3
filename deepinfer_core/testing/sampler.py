"""The sampler. Its noise is fixed, so every backend draws the reference's tokens."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from deepinfer_core.api import Draws, SamplingNeeds, SamplingTable
from deepinfer_core.testing.kit import Kit, Suite, shapes

EVERY_STAGE = SamplingNeeds(penalties=True, bias=True, truncation=True, noise=True)
HISTORY = 40
BIAS_ENTRIES = 6


def random_draws(kit: Kit, logits: Tensor) -> Draws:
    """Mix neutral and active parameters. History and bias name the tokens that could win."""
    count, vocab_size = logits.shape

    def pick(*values: float, dtype: torch.dtype = torch.float32, width: int = 0) -> Tensor:
        shape = (count, width) if width else (count,)
        index = torch.randint(len(values), shape, generator=kit.generator, device=kit.device)
        return torch.tensor(values, dtype=dtype, device=kit.device)[index]

    rows = torch.arange(count, device=kit.device).flip(0)
    likeliest = logits.topk(12).indices[rows]
    history = likeliest.gather(1, pick(*range(12), dtype=torch.int64, width=HISTORY))
    history[:, 1] = ~history[:, 1]
    table = SamplingTable(
        stream=pick(-(2**63), -7, 12345, 2**62, dtype=torch.int64) + rows,
        prompt_length=pick(2, 5, dtype=torch.int64),
        top_k=pick(1, 3, 20, 200, vocab_size, vocab_size, dtype=torch.int64),
        temperature=pick(0, 1e-6, 0.7, 1, 1, 3, 3),
        top_p=pick(0, 1e-9, 0.31, 0.9, 1, 1, 1),
        min_p=pick(0, 0, 0, 0.2, 1),
        presence_penalty=pick(0, -0.5, 2),
        frequency_penalty=pick(0, 0.25),
        repetition_penalty=pick(1, 0.5, 2),
        bias_count=pick(0, 2, BIAS_ENTRIES, dtype=torch.int64),
        bias_ids=likeliest[:, :BIAS_ENTRIES].contiguous(),
        bias_values=pick(0, -3, 2, width=BIAS_ENTRIES),
        banned_until=pick(0, 0, 20, dtype=torch.int64, width=BIAS_ENTRIES),
    )
    words = -(-vocab_size // 32)
    masks = pick(-1, 0, 0x0F0F3355, -(2**31) + 1, dtype=torch.int32, width=words)
    masks[:, 0] |= 0xFF00
    positions = pick(5, 19, 20, HISTORY, dtype=torch.int64)
    return Draws(rows, positions, table, history.int(), EVERY_STAGE, masks)


def _tied_logits(kit: Kit, shape: tuple[int, int]) -> Tensor:
    return (kit.random(*shape, scale=6, dtype=torch.float32)).round() / 2


class SamplerSuite(Suite):
    kinds = ("sampler",)
    dtypes = ("float32",)

    @shapes(small=[(24, 301)], real=[(200, 128256), (200, 49155)])
    def test_each_stage(self, kit: Kit, shape: tuple[int, int]) -> None:
        logits = _tied_logits(kit, shape)
        original, everything = logits.clone(), random_draws(kit, logits)
        greedy = replace(everything, needs=SamplingNeeds(), masks=None)
        seen: list[Tensor] = []
        for draws in (
            greedy,
            replace(greedy, needs=SamplingNeeds(penalties=True)),
            replace(greedy, needs=SamplingNeeds(bias=True)),
            replace(greedy, masks=everything.masks),
            replace(greedy, needs=SamplingNeeds(noise=True)),
            replace(greedy, needs=SamplingNeeds(noise=True, truncation=True)),
            everything,
        ):
            tokens = kit.backends.sampler.draw(logits, draws)
            assert tokens.tolist() == kit.reference.sampler.draw(logits, draws).tolist()
            assert not any(torch.equal(tokens, other) for other in seen), "the stage did nothing"
            apart = tokens, vars(kit.backends.sampler.score(logits, tokens, 3))
            drawn, scores = kit.backends.sampler.draw_and_score(logits, draws, 3)
            torch.testing.assert_close((drawn, vars(scores)), apart, rtol=0, atol=0)
            assert torch.equal(logits, original)
            seen.append(tokens)

    def test_the_noise_is_the_hosts(self, kit: Kit) -> None:
        """The reference shares the device, and with it any fault in 64-bit arithmetic."""
        logits = kit.random(64, 301, dtype=torch.float32)
        draws = replace(random_draws(kit, logits), needs=SamplingNeeds(noise=True), masks=None)
        table = SamplingTable(**{name: t.cpu() for name, t in vars(draws.table).items()})
        on_host = replace(
            draws, rows=draws.rows.cpu(), positions=draws.positions.cpu(), table=table
        )
        expected = kit.reference.sampler.draw(logits.cpu(), on_host)
        assert kit.backends.sampler.draw(logits, draws).tolist() == expected.tolist()

    def test_draws_stay_in_range_whatever_the_logits(self, kit: Kit) -> None:
        logits = _tied_logits(kit, (12, 301))
        draws = random_draws(kit, logits)
        logits[0::3], logits[1::3], logits[2::3] = torch.nan, -torch.inf, torch.inf
        tokens = kit.backends.sampler.draw(logits, draws)
        assert ((tokens >= 0) & (tokens < 301)).all()

    @shapes(small=[(9, 301), (8, 4500)], real=[(200, 128256), (200, 49155)])
    def test_score(self, kit: Kit, shape: tuple[int, int]) -> None:
        logits = _tied_logits(kit, shape)
        ids = torch.arange(shape[0], device=kit.device)
        for top_k in (0, 5, 200):
            ours = kit.backends.sampler.score(logits, ids, top_k)
            expected = kit.reference.sampler.score(logits, ids, top_k)
            torch.testing.assert_close(vars(ours), vars(expected), rtol=0, atol=2e-5)
        kit.assert_rowwise(
            lambda logits, ids: kit.backends.sampler.score(logits, ids, 0).chosen,
            [logits + kit.random(*shape), ids],
            [1, 7],
        )
