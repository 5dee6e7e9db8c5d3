"""The draft stages, as a drafter would use them."""

import pytest
import torch

from tests.deepseek_v41.support import CASES, EXACT, OneSequence, by_hand, golden


def observe(sequence, stages, token_ids, **how):
    hidden = sequence.model.forward(sequence.batch(token_ids, **how), taps=stages.taps)
    stages.observe(hidden.taps, hidden.tapped)
    return len(hidden.tapped.positions)


def draft(sequence, stages, token_id, *, count=5, padding=0):
    logits = []

    def choose(slot, scores):
        assert slot == len(logits)
        logits.append(scores[0])
        return scores.argmax(1)

    inputs = torch.tensor([[token_id, 1, sequence.length]] + [[0, 0, 0]] * padding)
    inputs = inputs.T.contiguous().to(sequence.device)
    ids, confidences = stages.draft(*inputs, sequence.state, count=count, choose=choose)
    return ids[0].cpu(), torch.stack(logits).cpu(), confidences[0].cpu()


@pytest.mark.parametrize("name", ["len5", "len33", "len300"])
def test_drafts_logits_and_confidences(accelerator, name):
    ids, greedy = CASES[name]["prompt_ids"], CASES[name]["exact"]["greedy_ids"]
    expected = {
        key.split(".")[1]: t for key, t in golden("dspark_exact").items() if f"{name}." in key
    }
    with by_hand(accelerator=accelerator, dtype="float32") as model:
        stages = model.draft_stages()
        assert not stages.state.keys() & model.state.keys()
        sequence = OneSequence(model, stages.state)
        chunks = [ids[first : first + 97] for first in range(0, len(ids), 97)]
        tapped = sum(observe(sequence, stages, chunk, horizon=len(ids)) for chunk in chunks)
        assert tapped < len(ids) or name == "len5"
        for row in range(19):
            observe(sequence, stages, greedy[row : row + 1], decode=True)
            drafts, logits, confidences = draft(sequence, stages, greedy[row + 1])
            assert drafts.tolist() == expected["draft_ids"][row].tolist()
            assert (confidences - expected["confidence"][row]).abs().max() < EXACT
            if row < len(expected["logits"]):
                assert (logits - expected["logits"][row]).abs().max() < EXACT


def test_a_draft_depends_on_neither_the_count_nor_padding_nor_refused_drafts(accelerator):
    ids = CASES["len33"]["prompt_ids"]
    with by_hand(accelerator=accelerator, batch_invariant=True, rollback=5) as model:
        stages = model.draft_stages()
        plain, speculated = OneSequence(model, stages.state), OneSequence(model, stages.state)
        observe(plain, stages, ids)
        observe(speculated, stages, ids[:-1], horizon=len(ids) - 1)
        observe(speculated, stages, ids[-1:] + [3] * 5, decode=True)
        speculated.length = len(ids)
        fewer = draft(speculated, stages, 7, count=2, padding=2)
        for found, expected in zip(fewer, draft(plain, stages, 7), strict=True):
            assert torch.equal(found, expected[:2])
