"""A plugin with a model that has both kinds of state, and whose logits show any fault in either."""

import json

import torch
from safetensors.torch import save_file

from deepinfer_core.api import Architecture, Hidden, Model, Offer, StateSpec, TensorSpec, hookimpl
from tests.support.checkpoints import VOCAB_SIZE

WINDOW = 5
MODULUS = 251
TABLE = torch.randn(MODULUS, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))


def write_ring(folder):
    save_file({"logits": TABLE}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architectures": ["Ring"]}))
    return folder


def digest(everything, window):
    """Whole numbers, so the order of the sums cannot matter. A NaN raises `ValueError`."""
    weighted = (
        index * value for part in (everything, window) for index, value in enumerate(part, 1)
    )
    return int(sum(weighted)) % MODULUS


def greedy_tokens(prompt, count):
    """What the model says, worked out with no state at all."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(TABLE[digest(tokens, tokens[-WINDOW:])].argmax()))
    return tokens[len(prompt) :]


class RingArchitecture(Architecture):
    vocab_size = VOCAB_SIZE
    max_positions = 512
    features = frozenset()

    def tensors(self):
        return {"logits": TensorSpec((MODULUS, VOCAB_SIZE), "F32")}

    def build(self, context):
        return RingModel(context.weights.load("logits"), WINDOW + context.rollback)


class RingModel(Model):
    """Keeps every token in pages, and the last few in a ring that is addressed by position."""

    page_size = 16

    def __init__(self, table, ring_size):
        self.table = table
        self.state = {
            "pages": StateSpec((self.page_size,), torch.float32),
            "ring": StateSpec((ring_size,), torch.float32, paged=False),
        }

    def embed(self, token_ids):
        return token_ids[:, None]

    def forward(self, batch, *, taps=()):
        pages, rings = batch.state["pages"], batch.state["ring"]
        pages.view(-1)[batch.slots] = batch.token_ids.float()
        digests = []
        for token, position, row in zip(
            batch.token_ids, batch.positions.tolist(), batch.token_rows, strict=True
        ):
            ring = rings[row]
            ring[position % len(ring)] = token
            window = torch.arange(max(0, position + 1 - WINDOW), position + 1) % len(ring)
            everything = pages[batch.page_table[row]].flatten()[: position + 1]
            digests.append(digest(everything.tolist(), ring[window].tolist()))
        final = torch.tensor(digests)[:, None]
        return Hidden(final if batch.outputs is None else final[batch.outputs], tapped=batch)

    def logits(self, hidden):
        return self.table[hidden[:, 0]]


@hookimpl
def deepinfer_model():
    yield Offer("Ring", RingArchitecture)
