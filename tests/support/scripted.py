"""A plugin with a model whose logits depend only on the position, as its config.json dictates."""

import json

import torch
from safetensors.torch import save_file

from deepinfer_core.api import Architecture, Hidden, Model, Offer, StateSpec, TensorSpec, hookimpl
from tests.support.checkpoints import END, FIRST_WORD, VOCAB_SIZE, write_tokenizer

POSITIONS = 512
CERTAIN = 50.0


def write_scripted(folder, script=(), *, logits=None, prompt_length=1, **config):
    """After a prompt of `prompt_length` tokens the model says `script`, and then ends.

    An item of the script is a token id, or a string that becomes one token. With `logits`, a dict
    by token id, the model has those at every position instead, and -CERTAIN for other tokens.
    """
    words = sorted({item for item in script if isinstance(item, str) and len(item.encode()) > 1})
    write_tokenizer(folder, words)

    def token_id(item):
        if isinstance(item, int):
            return item
        return FIRST_WORD + words.index(item) if item in words else ord(item)

    table = torch.zeros(POSITIONS, VOCAB_SIZE)
    if logits is None:
        said = [END] * (prompt_length - 1) + [token_id(item) for item in script]
        table[range(POSITIONS), said + [END] * (POSITIONS - len(said))] = CERTAIN
    else:
        table -= CERTAIN
        table[:, list(logits)] = torch.tensor(list(logits.values()), dtype=torch.float32)
    save_file({"logits": table}, folder / "model.safetensors")
    config = {"architectures": ["Scripted"], "eos_token_id": END, **config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class ScriptedArchitecture(Architecture):
    vocab_size = VOCAB_SIZE
    max_positions = POSITIONS
    features = frozenset()

    def tensors(self):
        return {"logits": TensorSpec((POSITIONS, VOCAB_SIZE), "F32")}

    def build(self, context):
        return ScriptedModel(context.weights.load("logits"))


class ScriptedModel(Model):
    page_size = 16

    def __init__(self, table):
        self.table = table
        self.state = {"unused": StateSpec((self.page_size,), torch.float32)}

    def embed(self, token_ids):
        return token_ids[:, None]

    def forward(self, batch, *, taps=()):
        positions = batch.positions if batch.outputs is None else batch.positions[batch.outputs]
        return Hidden(positions[:, None], tapped=batch)

    def logits(self, hidden):
        return self.table[hidden[:, 0]]


@hookimpl
def deepinfer_model():
    yield Offer("Scripted", ScriptedArchitecture)
