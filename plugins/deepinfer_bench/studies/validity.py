"""Sample from a trained model under varied constraints, and check each output independently."""

# ruff: noqa: RUF001

from __future__ import annotations

import ast
import csv
import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jsonschema import Draft202012Validator, FormatChecker
from pydantic import BaseModel, Field

from deepinfer_core import LLM, SamplingParams


class Task(NamedTuple):
    prompt: str
    constraint: dict[str, Any]
    check: Callable[[str], object]


class Person(BaseModel):
    name: str = Field(min_length=1, max_length=40)
    age: int = Field(ge=0, le=120)
    role: Literal["admin", "user"] | None


class Tree(BaseModel):
    value: int = Field(gt=0, lt=100)
    children: list[Tree] = Field(max_length=1)


def regex(prompt: str, pattern: str) -> Task:
    return Task(prompt, {"regex": pattern}, re.compile(pattern).fullmatch)


def schema(prompt: str, **keywords: Any) -> Task:
    validator = Draft202012Validator(keywords, format_checker=FormatChecker())
    return Task(
        f"{prompt} Answer in JSON.",
        {"json_schema": keywords},
        lambda text: validator.is_valid(json.loads(text)),
    )


def choice(prompt: str, *options: str) -> Task:
    return Task(prompt, {"choice": options}, options.__contains__)


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def is_arithmetic(text: str) -> bool:
    kinds = ast.Expression, ast.BinOp, ast.Constant, ast.Add, ast.Mult
    return all(isinstance(node, kinds) for node in ast.walk(ast.parse(text, mode="eval")))


def is_balanced(text: str) -> bool:
    while "()" in text:
        text = text.replace("()", "")
    return not text


ARITHMETIC = """
root ::= atom ([+*] atom){1,2}
atom ::= [1-9] [0-9]? | "(" root ")"
"""
TABLE = r"""
root ::= (cell "," cell "\n"){2}
cell ::= [^,"\r\n\0а-я]{1,8}
"""

TASKS = [
    regex("Write three Greek letters.", "[α-ω]{3}"),
    schema("Describe a person.", **Person.model_json_schema()),
    Task("Write a sum.", {"ebnf": ARITHMETIC}, is_arithmetic),
    choice("日本の首都は?", "東京", "大阪", "Kyōto"),
    regex("Скажи да.", "[^а-я]{1,4}"),
    regex("Give a phone number.", r"\(\d{3}\) \d{3}-\d{4}"),
    regex("Write a short sentence.", r"[A-Z][a-z]+( [a-z]+){2,6}[.!?]"),
    regex("你好", "[\u4e00-\u9fff]{2,6}。"),
    regex("Show some emoji.", "[😀-🙏]{1,3}"),
    regex("Invent a password.", r"(?=.*\d)(?=.*[A-Z])[A-Za-z\d]{6,10}"),
    regex("Name a colour in CSS.", r"(?i)#[0-9a-f]{6}|rgb\(\d{1,3}(, \d{1,3}){2}\)"),
    choice("Is the sky blue?", "yes", "yes, mostly", "no"),
    schema("Make a small tree.", **Tree.model_json_schema()),
    schema("Give a large number.", type="integer", minimum=0, maximum=9_000_000_000),
    schema("Give a probability.", **record(p={"type": "number", "exclusiveMaximum": 1})),
    schema("Give a score.", type="integer", minimum=10, maximum=500, multipleOf=7),
    schema("When was it?", **record(day={"type": "string", "format": "date"})),
    schema("Give an address.", type="string", format="ipv4"),
    schema("Größe und Stadt?", **record(größe={"enum": ["groß", "klein"]}, 市={"maxLength": 5})),
    schema("Say a short word.", allOf=[{"type": "string"}, {"maxLength": 2}]),
    schema("Quote a word.", type="string", pattern='^"[a-zé]+"$', maxLength=10),
    schema(
        "Give a name and a flag.",
        type="array",
        prefixItems=[{"type": "string"}, {"type": "boolean"}],
        items=False,
        minItems=2,
    ),
    schema(
        "Describe a pet.",
        oneOf=[
            record(kind={"const": "cat"}, lives={"type": "integer", "maximum": 9}),
            record(kind={"const": "dog"}, good={"type": "boolean"}),
        ],
    ),
    Task("Write brackets.", {"ebnf": 'root ::= "(" root? ")" root?'}, is_balanced),
    Task(
        "Write a table in CSV.",
        {"ebnf": TABLE},
        lambda text: (
            [len(row) for row in csv.reader(text.split("\n")[:-1])] == [2, 2]
            and not re.search("[а-я]", text)
        ),
    ),
]


def run(llm: LLM, tasks: list[Task], samples: int, max_tokens: int) -> Counter[str]:
    """Count the outputs that are valid, invalid, cut short and refused."""
    conversations = [[{"role": "user", "content": task.prompt}] for task in tasks]
    params = [
        SamplingParams(n=samples, seed=seed, max_tokens=max_tokens, **task.constraint)
        for seed, task in enumerate(tasks)
    ]
    counts: Counter[str] = Counter()
    for task, result in zip(tasks, llm.chat(conversations, params), strict=True):
        if result.error is not None:
            counts["refused"] += samples
            print(f"refused: {task.prompt} {result.error}")
        for output in result.outputs:
            if output.finish_reason == "length":
                counts["cut short"] += 1
            elif task.check(output.text):
                counts["valid"] += 1
            else:
                counts["invalid"] += 1
                print(f"invalid: {task.prompt} {output.text!r}")
    return counts
