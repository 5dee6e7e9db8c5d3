"""A plugin with a model that has the same logits at each of a million positions."""

import torch

from deepinfer_core.api import Offer, hookimpl
from tests.support.scripted import ScriptedArchitecture, ScriptedModel


class Weightless(ScriptedArchitecture):
    max_positions = 1 << 20

    def build(self, context):
        return WeightlessModel(context.weights.load("logits"))


class WeightlessModel(ScriptedModel):
    def logits(self, hidden):
        return super().logits(torch.zeros_like(hidden))


@hookimpl
def deepinfer_model():
    yield Offer("Weightless", Weightless)
