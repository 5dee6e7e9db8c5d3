"""The schedule, against clocks that tell a made-up cost."""

import numpy as np
import pytest
import torch

from deepinfer_core import SamplingParams
from deepinfer_core.api import Budgets, Outcome, Platform, Settings
from deepinfer_core.engine.device.graphs import padded_size
from deepinfer_core.reference.platform import CpuPlatform
from deepinfer_spec.calibration import Calibration
from deepinfer_spec.costs import LIFETIME
from deepinfer_spec.schedule import ConfidenceSchedule
from tests.support.scripted import ScriptedModel

DRAFTS = 5


class Device:
    """Drafts whose chances come from Beta(1.5, 0.5), and a host that learns two steps late."""

    def __init__(self, sequences, cost, drafting=0.0, bias=0.0):
        platform = CpuPlatform(Settings())
        platform.supports_graphs = True
        self.calibration = Calibration(platform)
        self.schedule = ConfidenceSchedule(platform, self.calibration, DRAFTS)
        sizes = {padded_size(sequences + n) for n in range(DRAFTS * sequences + 1)}
        most = DRAFTS * sequences
        self.budgets = Budgets(sequences, {min(s - sequences, most): s for s in sorted(sizes)})
        self.cost, self.drafting, self.bias, self.quality = cost, drafting, bias, 1.0
        self.rng, self.in_flight = np.random.default_rng(0), []

    def run(self, steps, budget=None):
        """Return tokens a second, and the share of steps that drafted."""
        tokens, seconds, drafted = np.sum([self.step(budget) for _ in range(steps)], axis=0)
        return tokens / seconds, drafted / steps

    def step(self, budget):
        sequences = self.budgets.sequences
        true = self.rng.beta(1.5, 0.5, (sequences, DRAFTS)) * self.quality
        bins = self.calibration.bins(torch.logit(torch.from_numpy(true)) + self.bias)
        chances = self.calibration.chances(bins).cumprod(dim=1)
        drafted = self.schedule.wants_drafts(self.budgets) if budget is None else budget > 0
        if budget is None:
            budget = self.schedule.budget(self.budgets, None) if drafted else 0

        ranks = chances.T.flatten().argsort(descending=True, stable=True).argsort()
        verified = (ranks.view(DRAFTS, -1) < budget).sum(dim=0).numpy()
        right = (self.rng.random(true.shape) < true).cumprod(axis=1).sum(axis=1)
        accepted = np.minimum(right, verified)
        judged = np.minimum(accepted + 1, DRAFTS)
        size = self.budgets.sizes[budget]
        seconds = self.cost(size) * self.rng.normal(1, 0.01)
        arrays = chances.numpy(), bins.numpy(), judged, np.minimum(right, judged)
        timed = seconds, self.drafting if drafted else None
        self.in_flight.append(
            Outcome(sequences, size, *timed, *(a[: drafted * sequences] for a in arrays))
        )
        if len(self.in_flight) == 2:
            self.schedule.learn(self.in_flight.pop(0))
        return sequences + accepted.sum(), seconds + drafted * self.drafting, drafted


COSTS = {
    "flat": lambda size: 10,
    "linear": lambda size: 10 + size / 16,
    "roofline": lambda size: max(10, size / 16),
    "stairs": lambda size: 6 + 4 * -(-size // 128),
}


@pytest.mark.parametrize("cost", COSTS)
def test_it_comes_near_the_best_constant_budget(cost):
    device = Device(64, COSTS[cost], drafting=1)
    device.run(100)
    rate, _ = device.run(200)
    gains = np.sort(device.rng.beta(1.5, 0.5, (6400, DRAFTS)).cumprod(axis=1), axis=None)[::-1]
    rates = [
        (64 + gains[: 100 * n].sum() / 100) / (1 + device.cost(size))
        for n, size in device.budgets.sizes.items()
    ]
    assert rate > 0.96 * max(rates)
    assert cost == "flat" or rate > 1.07 * rates[-1]


def test_it_backs_off_under_load_and_returns_when_drafts_are_good_again():
    device = Device(32, lambda size: 10 + size / 4, drafting=4)
    device.quality = 0.2
    device.run(100)
    rate, drafted = device.run(300)
    assert 0 < drafted < 0.1 and rate > 0.98 * 32 / device.cost(32)
    device.quality = 1.0
    device.run(150)
    assert device.run(50)[1] == 1


def test_a_slower_clock_does_not_make_other_sizes_look_cheap():
    device = Device(16, lambda size: 4 + size / 4)
    device.run(100)
    before, _ = device.run(200)
    device.cost = lambda size: 3 * (4 + size / 4)
    assert device.run(200)[0] > 0.96 * before / 3


def test_unlucky_first_timings_do_not_make_useless_drafts_look_free():
    device = Device(1, lambda size: 14 if size == 1 else 12)
    device.quality = 0.01
    device.run(30)
    device.cost = lambda size: 10 if size == 1 else 12
    device.run(60)
    assert device.run(200)[0] > 0.97 * device.run(200, budget=0)[0]


def test_the_curve_is_measured_again():
    device = Device(16, lambda size: size)
    device.run(50)
    device.cost = COSTS["flat"]
    device.run(LIFETIME)
    assert device.run(100)[0] > 0.96 * device.run(100, budget=80)[0]


def test_confidences_that_run_high_are_calibrated():
    device = Device(64, COSTS["flat"], bias=2.0)
    claimed = device.calibration.bins(torch.tensor([1.0, 2.0, 3.0]))
    true = torch.tensor([-1.0, 0.0, 1.0]).sigmoid()
    assert (device.calibration.chances(claimed) - true).min() > 0.2
    device.run(200)
    assert (device.calibration.chances(claimed) - true).abs().max() < 0.06


@pytest.mark.parametrize(("per_token", "speculates"), [(0.01, True), (100, False)])
def test_the_engine_times_its_own_steps(start, scripted, monkeypatch, per_token, speculates):
    clock, forward = [0.0], ScriptedModel.forward

    def timed(model, batch, **options):
        clock[0] += 1 + per_token * len(batch.positions)
        return forward(model, batch, **options)

    monkeypatch.setattr(ScriptedModel, "forward", timed)
    monkeypatch.setattr(Platform, "mark", lambda _: clock[0])
    params = SamplingParams(n=4, max_tokens=200, seed=0)
    with start(scripted(logits={1: 1.5, 2: 0}), plugins={"spec": {"method": "ngram"}}) as llm:
        llm.generate([1], params)
        before = llm.stats()["drafted_tokens"]
        llm.generate([1], params)
        drafted = llm.stats()["drafted_tokens"] - before
    assert drafted > 600 if speculates else drafted < 20
