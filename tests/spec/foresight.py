"""A plugin with a drafter that is told what the model will say, and where to be wrong."""

import itertools

import torch

from deepinfer_core.api import Drafter, DrafterSpec, DraftPolicy, Drafts, Offer, Options, hookimpl


class ForesightOptions(Options):
    texts: list[list[int]] = []  # noqa: RUF012
    """Whole sequences, prompts included. Their first tokens tell them apart."""
    drafts: int = 5
    wrong: tuple[int, ...] = ()
    """The slots at which it drafts another token."""
    always: tuple[int, ...] = ()
    """Drafts to propose whatever the sequence."""
    ragged: bool = False
    """Go through the budgets in turn, and now and then do not draft."""


class EveryBudget(DraftPolicy):
    def __init__(self):
        self.turns = itertools.count(1)

    def wants_drafts(self, budgets):
        self.turn = next(self.turns)
        return self.turn % 5 > 0

    def budget(self, budgets, chances):
        return list(budgets.sizes)[-self.turn % len(budgets.sizes)]


class Foresight(Drafter):
    def __init__(self, options, vocab_size, context):
        self.max_drafts = options.drafts
        if options.ragged:
            self.policy = EveryBudget()
        texts = torch.zeros(vocab_size, context.build.max_model_len, dtype=torch.int64)
        for text in options.texts:
            texts[text[0], : len(text)] = torch.tensor(text)
        errors = torch.tensor([slot in options.wrong for slot in range(options.drafts)])
        self.texts, self.errors, self.always = (
            tensor.to(context.build.platform.device)
            for tensor in (texts, errors, torch.tensor(options.always))
        )

    def draft(self, drafting):
        slots = torch.arange(self.max_drafts, device=self.texts.device)
        places = drafting.positions[:, None] + 1 + slots
        first = drafting.history[drafting.rows, 0].long()
        token_ids = self.texts[first[:, None], places] ^ self.errors
        if len(self.always):
            token_ids = self.always.expand_as(token_ids)
        # They neither fall nor keep to 0 and 1: the engine must not rely on a drafter's chances.
        return Drafts(token_ids, torch.sin(places * 7.0 + drafting.rows[:, None]) * 2)


@hookimpl
def deepinfer_options():
    return ForesightOptions


@hookimpl
def deepinfer_drafter(settings, architecture):
    if "foresight" in settings.plugins.tables:
        options = settings.plugins.options("foresight", ForesightOptions)
        spec = DrafterSpec(
            options.drafts, lambda context: Foresight(options, architecture.vocab_size, context)
        )
        yield Offer("foresight", lambda: spec, priority=1, capturable=True)
