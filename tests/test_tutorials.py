"""Follows the manual's tutorials: install an example, choose it, run it and test it."""

import hashlib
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
from tests.models.support import answers, start_loaded
from tests.support.checkpoints import write_checkpoint

ROOT = Path(__file__).parent.parent
BACKEND, MODEL = (ROOT / "plugins" / f"example_{kind}" for kind in ("backend", "model"))
PAGES = ("plugins.md", "add-a-chip.md", "add-a-model.md")
DOC = "".join((ROOT / "docs" / page).read_text() for page in PAGES)
PARAMS = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    # From a copy, since setuptools leaves files beside the sources.
    copies = tmp_path_factory.mktemp("source")
    sources = [shutil.copytree(folder, copies / folder.name) for folder in (BACKEND, MODEL)]
    site = tmp_path_factory.mktemp("site")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    python("-m", "pip", "install", *offline, "--target", site, *sources)
    return site


@pytest.fixture
def installed(site, tmp_path, monkeypatch):
    """The plugins are installed, and the working directory has the tutorial's deepinfer.toml."""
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


def test_the_backend_is_the_one_that_the_first_release_showed():
    """Backends were written from it. Before it changes, keep a copy for these tests to run."""
    digests = [hashlib.sha256((BACKEND / n).read_bytes()) for n in ("gemm.py", "plugin.py")]
    assert [each.hexdigest()[:16] for each in digests] == ["5e3ef520fc332ac4", "72def3cc8f7ac55f"]


def test_the_backends_own_copy_of_a_weight_never_goes_stale(installed, tiny_moe, tmp_path):
    other = write_checkpoint(tmp_path, "Qwen3MoeForCausalLM", seed=1)
    with start_loaded(tiny_moe) as old, start_loaded(other) as new:
        assert type(old.context.backends.gemm).__name__ == "Float64Gemm"
        assert answers(old.llm) != answers(new.llm)
        assert not old.reload(new), "it has no way to write in place"
        assert answers(old.llm) == answers(new.llm)


def test_their_own_tests_pass(installed):
    """The backend's are the conformance kit, and the model's a comparison with transformers."""
    for folder in (BACKEND, MODEL):
        shutil.copytree(folder / "tests", "tests", dirs_exist_ok=True)
    report = python("-m", "pytest", "-q", "-rp", "tests")
    assert re.match(r"\d\d+ passed in", report.splitlines()[-1])
    assert "PASSED tests/test_olmo2.py" in report


def test_importing_them_does_not_import_torch(installed):
    plugins = "deepinfer_example_backend.plugin, deepinfer_example_model.plugin"
    code = f"import sys, {plugins}; print('torch' in sys.modules)"
    assert python("-c", code) == "False\n"


def test_the_tutorials_show_the_files_as_they_are():
    shown = dict(re.findall(r"\]\(\.\./(\S+)\):\n\n```\w+\n(.*?)```", DOC, re.DOTALL))
    files = [path for folder in (BACKEND, MODEL) for path in folder.rglob("*.py")]
    hidden = {"__init__.py", "test_olmo2.py", "build"}
    files = [path for path in files if hidden.isdisjoint(path.relative_to(ROOT).parts)]
    assert shown == {path.relative_to(ROOT).as_posix(): path.read_text() for path in files}


def test_every_hook_and_suite_is_named():
    hooks = [name for name, _ in inspect.getmembers(HookSpecs, inspect.isfunction)]
    assert set(re.findall(r"`(deepinfer_[a-z_]+)`", DOC)) == {"deepinfer_core", *hooks}
    assert set(re.findall(r"`(\w+Suite)`", DOC)) == set(testing.__all__)
