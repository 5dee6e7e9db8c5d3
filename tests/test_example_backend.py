"""Follows the tutorial in docs/plugins.md: install the example, choose it, run it and test it."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from deepinfer_core import LLM, SamplingParams, testing
from deepinfer_core.api import SettingsError
from deepinfer_core.api.hooks import HookSpecs

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "plugins" / "example_backend"
DOC = (ROOT / "docs" / "plugins.md").read_text()
PARAMS = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    # From a copy, since setuptools leaves files beside the sources.
    source = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("source") / EXAMPLE.name)
    site = tmp_path_factory.mktemp("site")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    python("-m", "pip", "install", *offline, "--target", site, source)
    return site


@pytest.fixture
def installed(site, tmp_path, monkeypatch):
    """The plugin is installed, and the working directory has the tutorial's deepinfer.toml."""
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    [settings] = re.findall(r"```toml\n(accelerator.*?)```", DOC, re.DOTALL)
    Path("deepinfer.toml").write_text(settings)


def answer(model, prompts, **settings):
    with LLM(model, max_num_seqs=8, batch_invariant=True, **settings) as llm:
        return llm.generate(prompts, PARAMS)[-1].outputs[0]


def test_the_file_selects_it_with_its_options(installed, tiny_moe, monkeypatch):
    from deepinfer_example_backend.gemm import Float64Gemm

    linear, tiles = Float64Gemm.linear, []

    def recording(gemm, *arguments, **options):
        tiles.append(gemm.tile_rows)
        return linear(gemm, *arguments, **options)

    monkeypatch.setattr(Float64Gemm, "linear", recording)
    ours = answer(tiny_moe, "Hello")
    assert set(tiles) == {8}
    assert answer(tiny_moe, ["a", "bb" * 20, "Hello"]) == ours
    with pytest.raises(SettingsError, match=r"plugins\.example\.tile_rows"):
        answer(tiny_moe, "Hello", plugins={"example": {"tile_rows": 0}})

    Path("deepinfer.toml").write_text('accelerator = "cpu"')
    tiles.clear()
    usual = answer(tiny_moe, "Hello")
    assert not tiles, "it was taken without being named"
    assert ours.token_ids == usual.token_ids
    assert ours.token_logprobs != usual.token_logprobs
    assert ours.token_logprobs == pytest.approx(usual.token_logprobs, abs=1e-4)


def test_it_passes_the_conformance_kit(installed):
    shutil.copytree(EXAMPLE / "tests", "tests")
    summary = python("-m", "pytest", "-q", "tests").splitlines()[-1]
    assert re.match(r"\d\d+ passed in", summary)


def test_importing_it_does_not_import_torch(installed):
    code = "import sys, deepinfer_example_backend.plugin; print('torch' in sys.modules)"
    assert python("-c", code) == "False\n"


def test_the_tutorial_shows_the_files_as_they_are():
    shown = dict(re.findall(r"\[`([\w./]+)`\]\(\S+\):\n\n```\w+\n(.*?)```", DOC, re.DOTALL))
    assert set(shown) == {"gemm.py", "plugin.py", "pyproject.toml", "tests/test_float64.py"}
    assert shown == {name: (EXAMPLE / name).read_text() for name in shown}


def test_the_tables_have_every_hook_and_suite():
    rows = re.findall(r"^\| `(deepinfer_\w+)` \|(.*?)\|", DOC, re.MULTILINE)
    assert {hook: re.findall(r"\w+", arguments) for hook, arguments in rows} == {
        name: list(inspect.signature(hook).parameters)[1:]
        for name, hook in inspect.getmembers(HookSpecs, inspect.isfunction)
    }
    assert set(re.findall(r"^\| `(\w+Suite)`", DOC, re.MULTILINE)) == set(testing.__all__)
