"""A plugin with a model that plays an agent. Each token that it writes decides the next.

Its chat template ends the prompt with a cue for what the turn needs: a call of `add` if there are
tools, the result after a tool's answer, and otherwise a greeting.
"""

import json

import torch
from safetensors.torch import save_file

from deepinfer_core.api import Hidden, Offer, hookimpl
from tests.support.checkpoints import END, FIRST_WORD, VOCAB_SIZE, write_tokenizer
from tests.support.scripted import CERTAIN, POSITIONS, ScriptedArchitecture, ScriptedModel

REASONING, ARGUMENTS, RESULT, GREETING = "I add", {"a": 2, "b": 3}, {"total": 5}, "Hé; there"
SCRIPTS = {
    "1": [
        *("<think>", "I ", "add", "</think>"),
        *('<tool_call>{"name": "add", ', '"arguments": {"a": 2, ', '"b": 3}}</tool_call>'),
    ],
    "2": ['{"total"', ": 5}"],
    "3": ['<tool_call>{"name": "final_result", "arguments": {"total": 5}}</tool_call>'],
    "4": ["Hé", "; ", "there"],
}
TEMPLATE = """
{%- if tools %}<|turn|>system
{{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}<|turn|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}
{{- "<|end|>" }}{% endfor %}
{%- if add_generation_prompt %}<|turn|>assistant
{% if enable_thinking is false %}briefly {% endif %}
{%- if messages[-1].role == "tool" %}{{ 3 if "final_result" in tools | tojson else 2 }}
{%- else %}{{ 1 if tools else 4 }}{% endif %}{% endif %}"""


def write_agent(folder):
    words = [word for script in SCRIPTS.values() for word in script]
    write_tokenizer(folder, words)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    table = torch.zeros(POSITIONS, VOCAB_SIZE)
    table[:, END] = CERTAIN / 2
    for cue, script in SCRIPTS.items():
        token_ids = [FIRST_WORD + words.index(word) for word in script]
        table[[ord(cue), *token_ids[:-1]], token_ids] = CERTAIN
    save_file({"logits": table}, folder / "model.safetensors")
    config = {"architectures": ["Agent"], "eos_token_id": END}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class AgentArchitecture(ScriptedArchitecture):
    max_positions = 1 << 16

    def build(self, context):
        return AgentModel(context.weights.load("logits"))


class AgentModel(ScriptedModel):
    def forward(self, batch, *, taps=()):
        token_ids = batch.token_ids if batch.outputs is None else batch.token_ids[batch.outputs]
        return Hidden(token_ids[:, None], tapped=batch)


@hookimpl
def deepinfer_model():
    yield Offer("Agent", AgentArchitecture)
