import json
import subprocess
import sys
from pathlib import Path

import pytest

from deepinfer_core.api import SamplingParams, Settings
from deepinfer_core.cli import main

PLUGIN = """
from __future__ import annotations
import typer
from deepinfer_core.api import Command, SamplingParams, Settings, hookimpl

group = typer.Typer()

@group.command()
def inner(settings: Settings, params: SamplingParams, seed: str = "mine") -> None:
    print(settings.max_num_seqs, params.top_k, seed)

def single(word: str, settings: Settings) -> None:
    print(word, settings.max_model_len)
    raise typer.Exit(3)

def unusable(argument: Missing) -> None: ...

@hookimpl
def deepinfer_command():
    commands = {"single": single, "group": group, "unusable": unusable, "batch": single}
    return [Command(*pair) for pair in commands.items()]
"""


@pytest.mark.parametrize("args", [["--help"], ["batch", "--help"], ["--version"]])
def test_help_does_not_import_torch(args):
    command = [sys.executable, "-X", "importtime", "-m", "deepinfer_core", *args]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "deepinfer" in done.stdout
    assert "typer" in imported and "torch" not in imported


@pytest.mark.parametrize("command", ["generate", "batch"])
def test_every_field_is_a_flag(cli, command):
    words = cli(command, "--help").out.split()
    fields = {*Settings.model_fields, *SamplingParams.model_fields} - {"plugins", "backends"}
    fields -= {"return_routed_experts", "allow_weight_updates"}  # Only a trainer can use them.
    assert {f"--{field.replace('_', '-')}" for field in fields} <= set(words)


def test_flags_reach_the_records(batch, parrots, monkeypatch):
    Path("a.toml").write_text("max_num_seqs = 1\nenforce_eager = true\n[plugins.x]\nkept = 1")
    Path("schema.json").write_text('{"type": "string"}', "utf-16")
    monkeypatch.setenv("DEEPINFER_BATCH_INVARIANT", "1")
    flags = """--config a.toml --max-num-seqs 2 --no-batch-invariant --set plugins.x.k=a=b
        --set backends.gemm=g --temperature 0 --stop a,b --stop 7 --stop-token-ids 3 --top-k -1
        --logit-bias 5=-2.5 --ignore-eos -n 2 --json-schema schema.json"""
    assert batch([{"prompt": "a"}], *flags.split()).status == 0
    settings = parrots[0].settings
    assert (settings.max_num_seqs, settings.enforce_eager, settings.batch_invariant) == (
        2,
        True,
        False,
    )
    assert (settings.plugins.tables, settings.backends.gemm) == (
        {"x": {"kept": 1, "k": "a=b"}},
        "g",
    )
    assert parrots[0].last == SamplingParams(
        temperature=0,
        stop=["a,b", "7"],
        stop_token_ids=[3],
        top_k=-1,
        logit_bias={5: -2.5},
        ignore_eos=True,
        n=2,
        json_schema={"type": "string"},
    )


def test_a_grammar_is_read_from_its_file(batch, parrots):
    Path("g.ebnf").write_bytes(b'\xef\xbb\xbfroot ::= "a"\r\n')
    batch([{"prompt": "a"}], "--ebnf", "g.ebnf")
    assert parrots[0].last.ebnf == 'root ::= "a"\n'


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("generate", "prompt"),
        ("generat x", "generat"),
        ("generate x --max-token 3", "--max-tokens"),
        ("generate x --top-p 2", "top_p: Input should be less than or equal to 1"),
        ("generate x --max-model-len many", "max_model_len: Input should be a valid integer"),
        ("generate x --set dtyp=float32", "did you mean 'dtype'?"),
        ("generate x --set dtype", "--set takes KEY=VALUE"),
        ("generate x --config absent.toml", "absent.toml: No such file"),
        ("generate x --json-schema absent.json", "absent.json: No such file"),
        ("generate x --regex a --choice b", "only one of regex and choice"),
        ("generate x --regex (", "the regex does not compile"),
        ("generate \udce9", "not valid UTF-8"),
    ],
    ids=ascii,
)
def test_a_users_mistake_is_one_line(cli, parrots, args, expected):
    done = cli(*args.split())
    [line] = done.err.splitlines()
    assert (done.status, done.out) == (2, "")
    assert line.startswith("error: ") and expected.lower() in line.lower()


def test_a_plugins_commands_get_the_flags(cli, install_plugin):
    install_plugin("commands", "cli_commands", PLUGIN)
    done = cli("single", "hi", "--max-model-len", 9)
    assert (done.status, done.out) == (3, "hi 9\n")
    for _ in range(2):
        done = cli("group", "inner", "--max-num-seqs", 2, "--top-k", 4, "--seed", "own")
        assert (done.status, done.out) == (0, "2 4 own\n")
    listed = cli("--help").err
    assert "'unusable' is left out" in listed and "'batch' is left out" in listed


@pytest.mark.parametrize("config", ["", 'plugins.enabled = ["broken"]', "not toml"])
def test_nothing_breaks_help(cli, install_plugin, config):
    install_plugin("broken", "cli_broken", "raise OSError('no driver')")
    Path("deepinfer.toml").write_text(config)
    done = cli("--help")
    assert done.status == 0 and "generate" in done.out
    assert "no driver" in done.err


@pytest.mark.parametrize("with_model", [False, True])
def test_plugins_shows_the_constraint_engine(cli, tiny_llama, with_model):
    pytest.importorskip("xgrammar")
    flags = ["--model", str(tiny_llama)] if with_model else []
    choices = json.loads(cli("plugins", "--json", *flags).out)["choices"]
    assert {each["kind"]: each["chosen"] for each in choices}["constraint_engine"] == "xgrammar"


def test_plugins_shows_what_is_broken_and_what_is_chosen(cli, install_plugin):
    install_plugin("broken", "cli_broken", "raise OSError('no [driver]')")
    report = json.loads(cli("plugins", "--json", "--accelerator", "cpu").out)
    broken = {
        "name": "broken",
        "version": "1.0",
        "state": "broken",
        "detail": "OSError: no [driver]",
    }
    assert broken in report["plugins"]
    assert {choice["kind"]: choice["chosen"] for choice in report["choices"]}["platform"] == "cpu"
    table = cli("plugins").out
    assert "no [driver]" in table and "attention" in table

    named = cli("plugins", "--set", "plugins.enabled=broken")
    assert named.status == 2 and "no [driver]" in named.err


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        (["serve"], "serve"),
        (["plugins", "--set", "plugins.spec.method=ngram"], "spec"),
        (["plugins", "--accelerator", "nvidia"], "nvidia"),
    ],
)
def test_a_missing_plugin_of_ours_names_its_extra(arguments, extra, monkeypatch, capsys):
    monkeypatch.setattr("deepinfer_core.registry.entry_points", lambda **_: [])
    assert main(arguments) == 2
    assert f'pip install ".[{extra}]"' in capsys.readouterr().err
