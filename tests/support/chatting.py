"""Scripted models that chat, with templates that have each notation."""

import json

from tokenizers import Tokenizer

from tests.support.checkpoints import FIRST_WORD, write_tokenizer

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>"]
TAGS += ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
HINTS = {
    "hermes": "<tool_call></tool_call>",
    "qwen3_coder": "<tool_call><function=f><parameter=p></tool_call>",
    "granite3": "<|tool_call|>",
    "llama3": 'ipython "parameters": ',
    "mistral": "[TOOL_CALLS]",
    "think": "",
}
QUESTION = [{"role": "user", "content": "?"}]


def template(notation):
    """With `QUESTION`, no tool or one whose name has one letter, its prompts have 3 tokens."""
    return (
        f"{{# <think> {HINTS[notation]} #}}"
        "{% for tool in tools or [{'function': {'name': '-'}}] %}"
        "{{ tool.function.name }}{% endfor %}"
        "{% for message in messages %}{{ message.content }}{% endfor %}"
        "{{ '</think>' if enable_thinking is false else '<|turn|>' }}"
    )


def add_chat(folder, notation="hermes", tags="ordinary"):
    """Give a checkpoint a template, and make the tags that its vocabulary has added tokens."""
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    present = [tag for tag in TAGS if backend.token_to_id(tag) is not None]
    (backend.add_special_tokens if tags == "special" else backend.add_tokens)(present)
    backend.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<|end|>", "chat_template": template(notation)}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def add_tags(folder, notation, tags):
    """Likewise for a model of random weights. Return the ids of the tags, unless spelled."""
    words = [] if tags == "spelled" else TAGS
    write_tokenizer(folder, words)
    add_chat(folder, notation, tags)
    return {tag: token_id for token_id, tag in enumerate(words, FIRST_WORD)}


def tool(name="f", parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def deepseek_calls(*calls):
    """In each call, `{}` stands for the separator."""
    begin, end, call_begin, separator, call_end = (
        f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
        for words in ("calls begin", "calls end", "call begin", "sep", "call end")
    )
    return begin + "".join(call_begin + call.format(separator) + call_end for call in calls) + end


def kimi_calls(*calls):
    inner = "".join(
        f"<|tool_call_begin|>{call_id}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
        for call_id, arguments in calls
    )
    return f"<|tool_calls_section_begin|>{inner}<|tool_calls_section_end|>"
