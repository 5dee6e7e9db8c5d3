"""Every name that version 0.1.0 showed still works, or the changelog has the upgrade step.

test_docs.py runs that version's examples, and test_tutorials.py its backend. What it stored is
opened by cli/test_resuming.py and kvstore/test_released.py.
"""

import functools
import inspect
import re
import tomllib
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import get_args

import pytest
import typer
from pydantic import BaseModel

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api.hooks import HookSpecs
from deepinfer_core.cli import app
from deepinfer_core.config import load_settings

ROOT = Path(__file__).parents[1]
RELEASED = tomllib.loads((ROOT / "tests" / "data" / "release_0_1" / "names.toml").read_text())
UPGRADING = "".join(
    re.findall(r"^### Upgrading$(.*?)^#", (ROOT / "CHANGELOG.md").read_text(), re.M | re.S)
)
# What has changed on purpose, and the words by which its upgrade step is found.
BREAKS = {
    "AllToAllDispatch.pack": "`AllToAllDispatch`",
    "AllToAllDispatch.unpack": "`AllToAllDispatch`",
    "Prompt.__init__": "`reasoning_end`",
    "Prompt.reasoning_end": "`reasoning_end`",
    "Prompt.reply_parser": "`ReplyParser`",
    "Reply": "`Reply`",
    "ReplyParser": "`ReplyParser`",
    "Request.encode": "`Request.encode`",
}

pytestmark = pytest.mark.usefixtures("bare_environment")


def accepts(function, parameters):
    """Whether calls that were written for these parameters still mean the same."""
    positional, _, keywords = (part.strip(",") for part in parameters.partition("*"))
    positional = positional.split(",") if positional else []
    signature = inspect.signature(function)
    given = ["self"] * ("self" in signature.parameters) + positional
    try:
        bound = signature.bind(*given, **{name: name for name in keywords.split(",") if name})
    except TypeError:
        return False
    return all(bound.arguments.get(name) == name for name in positional)


def has(cls, member):
    name, _, parameters = member.removesuffix(")").partition("(")
    if member.endswith(")"):
        return hasattr(cls, name) and accepts(getattr(cls, name), parameters)
    return hasattr(cls, name) or any(name in inspect.get_annotations(base) for base in cls.__mro__)


def test_the_exports_keep_their_members_and_parameters():
    broken = set()
    for module, exports in RELEASED["exports"].items():
        for name, members in exports.items():
            if (value := getattr(import_module(module), name, None)) is None:
                broken.add(name)
            else:
                lost = (member for member in members.split() if not has(value, member))
                broken |= {f"{name}.{member.partition('(')[0]}" for member in lost}
    assert broken == BREAKS.keys()


def test_a_changed_signature_is_noticed():
    assert accepts(lambda a, b, c=0, *, d, e=0: None, "a,b,*,d")
    for changed in (lambda b, a: None, lambda a: None, lambda a, b, c: None, lambda a, *, b: None):
        assert not accepts(changed, "a,b")


def test_each_break_has_its_upgrade_step():
    assert not [words for words in (*BREAKS.values(), "`benchmarks/`") if words not in UPGRADING]


def test_the_hooks_keep_their_arguments():
    for hook, arguments in RELEASED["hooks"].items():
        assert set(arguments.split()) <= set(inspect.signature(getattr(HookSpecs, hook)).parameters)


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_keeps_its_flags(name):
    path = name.split()
    command = typer.main.get_command(app._assemble(path[0]))
    for word in path:
        command = command.commands[word]
    flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    for word in RELEASED["commands"][name].split():
        assert set(RELEASED["flag_groups"].get(word, word).split()) <= flags
    variables = {each.envvar for each in command.params}
    assert "--api-key" not in flags or {"SERVE_API_KEY", "SERVE_CLUSTER_KEY"} <= variables


def test_the_settings_keep_their_defaults():
    defaults = {key: repr(value) for key, value in load_settings(None, {}).model_dump().items()}
    # Unset, it is still off wherever it would cost more than 3%.
    assert RELEASED["settings"].items() - defaults.items() == {("batch_invariant", "False")}
    assert RELEASED["sampling"].items() <= {(key, repr(value)) for key, value in SamplingParams()}


@pytest.mark.parametrize(
    ("variable", "text", "key", "value"),
    [
        ("MAX_MODEL_LEN", "4096", "max_model_len", 4096),
        ("BATCH_INVARIANT", "1", "batch_invariant", True),
        ("SWA_REPLAY", "bounded", "swa_replay", "bounded"),
        ("SWA_REPLAY_TOKENS", "99", "swa_replay_tokens", 99),
        ("QUANTIZE_ATTENTION_OUTPUT", "false", "quantize_attention_output", False),
        ("HF_MODEL_DIR", str(ROOT), "model", str(ROOT)),
        ("BACKENDS__GEMM", "reference", "backends.gemm", "reference"),
        ("PLUGINS__ENABLED", '["spec"]', "plugins.enabled", ("spec",)),
    ],
)
def test_a_variable_keeps_its_meaning(variable, text, key, value, monkeypatch):
    monkeypatch.setenv(f"DEEPINFER_{variable}", text)
    assert functools.reduce(getattr, key.split("."), load_settings(None, {})) == value


def defaults_of(options, table):
    for key, field in options.model_fields.items():
        types = (field.annotation, *get_args(field.annotation))
        if inner := [t for t in types if inspect.isclass(t) and issubclass(t, BaseModel)]:
            yield from defaults_of(inner[0], f"{table}.{key}")
        else:
            yield f"{table}.{key}", repr(field.default)


def test_the_plugins_keep_their_names_and_tables():
    installed = entry_points(group="deepinfer")
    assert set(RELEASED["names"]["plugins"].split()) <= installed.names
    defaults = {
        pair
        for name in {key.partition(".")[0] for key in RELEASED["options"]}
        for pair in defaults_of(installed[name].load().deepinfer_options(), name)
    }
    assert RELEASED["options"].items() <= defaults


def test_the_extras_and_the_counters_keep_their_names(tiny_llama):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(RELEASED["names"]["extras"].split()) <= project["optional-dependencies"].keys()
    with LLM(tiny_llama, accelerator="cpu") as llm:
        assert set(RELEASED["names"]["stats"].split()) <= llm.stats().keys()
