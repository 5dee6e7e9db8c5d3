"""Splitting a reply that marks its parts with <think> and <tool_call> tags."""

from __future__ import annotations

import hashlib
import json

from deepinfer_core.api import Reply, ReplyParser
from deepinfer_core.api.prompt import ToolCall
from deepinfer_core.text.stream import start_of_unfinished

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"


class TaggedReplyParser(ReplyParser):
    """Reasoning may open the reply, and calls may follow. Line breaks beside a tag belong to it."""

    def __init__(self, *, may_think: bool, thinking: bool, may_call: bool, salt: bytes) -> None:
        """`salt` makes the ids of calls differ from those in the conversation's other turns."""
        self._step = self._reasoning if thinking else self._opening if may_think else self._text
        self._may_call = may_call
        self._digest = hashlib.sha256(salt)
        self._unread = ""
        self._after_tag = thinking
        self._breaks = 0  # Line breaks that were read, and that a tag may yet claim.
        self._call_text: list[str] = []

    def feed(self, text: str, *, last: bool) -> Reply:
        reply = Reply()
        self._unread += text
        while self._step(reply, last):
            pass
        return reply

    # Each step reads what it can, and returns whether it has handed over to another.

    def _opening(self, reply: Reply, last: bool) -> bool:
        text = self._unread.lstrip("\n")
        self._breaks += len(self._unread) - len(text)
        self._unread = text
        if text.startswith(THINK):
            self._unread, self._step = text.removeprefix(THINK), self._reasoning
            self._breaks, self._after_tag = 0, True
        elif THINK.startswith(text) and not last:
            return False
        else:
            self._step = self._text
        return True

    def _reasoning(self, reply: Reply, last: bool) -> bool:
        text, found = self._read_prose(END_THINK, last)
        reply.reasoning += text
        if found:
            self._step, self._breaks, self._after_tag = self._text, 0, True
        return found

    def _text(self, reply: Reply, last: bool) -> bool:
        text, found = self._read_prose(CALL if self._may_call else None, last)
        reply.text += text
        if found:
            self._step = self._call
        return found

    def _call(self, reply: Reply, last: bool) -> bool:
        text, found = self._read(END_CALL, last)
        self._call_text.append(text)
        if not found and not last:
            return False
        body = "".join(self._call_text)
        if call := self._parse_call(body) if found else None:
            reply.tool_calls.append(call)
        else:
            reply.text += "\n" * self._breaks + CALL + body + (END_CALL if found else "")
        self._step, self._breaks, self._after_tag = self._text, 0, call is not None
        self._call_text.clear()
        return True

    def _read(self, tag: str | None, last: bool) -> tuple[str, bool]:
        """Consume up to and including `tag`, or else all that cannot be its beginning."""
        if tag and tag in self._unread:
            text, _, self._unread = self._unread.partition(tag)
            return text, True
        cut = start_of_unfinished(self._unread, [tag] if tag and not last else [])
        text, self._unread = self._unread[:cut], self._unread[cut:]
        return text, False

    def _read_prose(self, tag: str | None, last: bool) -> tuple[str, bool]:
        text, found = self._read(tag, last)
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        prose = text.rstrip("\n") if found or (tag and not last) else text
        breaks = len(text) - len(prose)
        if prose or (last and not found):
            prose, self._breaks = "\n" * self._breaks + prose, 0
        self._breaks += breaks
        return prose, found

    def _parse_call(self, body: str) -> ToolCall | None:
        try:
            call = json.loads(body)
            name, arguments = call["name"], call.get("arguments", {})
            if not isinstance(name, str) or not isinstance(arguments, dict):
                return None
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            self._digest.update((name + written).encode())
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        return {
            "id": f"call_{self._digest.hexdigest()[:24]}",
            "type": "function",
            "function": {"name": name, "arguments": written},
        }
