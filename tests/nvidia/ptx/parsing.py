"""From the text of a kernel to its instructions."""

import re
from collections import defaultdict
from functools import cache
from typing import NamedTuple


class Address(NamedTuple):
    base: str
    offset: int


class Instruction(NamedTuple):
    guard: str | None
    opcode: str
    parts: list[str]
    """The opcode between its dots. The last is usually a type."""
    operands: list
    """Each is a name, a number as text, an `Address`, or a list of operands."""
    text: str


class Code(NamedTuple):
    parameters: list[str]
    threads: int
    instructions: list[Instruction]
    labels: dict[str, list[int]]
    """Inline assembly repeats its labels. A branch means the nearest."""
    tables: dict[str, list[str]]


def _operands(text):
    return [_operand(item.strip()) for item in re.findall(r"\[.*?\]|\{.*?\}|[^,\s]+", text)]


def _operand(text):
    if match := re.fullmatch(r"\[ ?([%\w]+) ?(?:\+ ?(-?\w+) ?)?\]", text):
        return Address(match[1], int(match[2] or "0", 0))
    return _operands(text[1:-1]) if text[0] in "[{" else text


@cache
def parse(ptx):
    ptx = re.sub(r"//.*|\.loc\s.*", "", ptx)
    head, body = re.search(r"\.entry (.*?)\{(.*?)\$L__func_end0", ptx, re.DOTALL).groups()
    instructions, labels, tables = [], defaultdict(list), {}
    for statement in body.split(";"):
        text = " ".join(statement.split()).lstrip("{} ")
        while label := re.match(r"([\w$]+):(?!:)", text):
            name, text = label[1], text[label.end() :].lstrip("{} ")
            labels[name].append(len(instructions))
        if text.startswith(".branchtargets"):
            tables[name] = _operands(text.removeprefix(".branchtargets"))
        elif match := re.fullmatch(r"(?:@(\S+) )?(\w[\w.:]*)(.*)", text):
            guard, opcode, rest = match.groups()
            instructions.append(
                Instruction(guard, opcode, opcode.split("."), _operands(rest), text)
            )
    threads = int(re.search(r"\.(?:reqntid|maxntid) (\d+)", head)[1])
    return Code(re.findall(r"\w+_param_\d+", head), threads, instructions, labels, tables)
