"""The check at start-up, and `deepinfer plugins --check`, on backends that are wrong on purpose."""

import json
import logging
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

from deepinfer_core import LLM
from deepinfer_core.api import Gemm, StartupError
from deepinfer_core.cli import main
from deepinfer_core.testing.runner import SUITES
from tests.deepseek_v41.support import TINY

SMALL = {"accelerator": "cpu", "max_num_seqs": 2, "max_model_len": 64}


@pytest.fixture
def fault(install_plugin, monkeypatch):
    install_plugin("doubtful", "tests.doubtful")
    return lambda name: monkeypatch.setenv("FAULT", name)


@pytest.fixture
def models(tiny_llama, tiny_moe):
    return {"llama": tiny_llama, "moe": tiny_moe, "v41": TINY}


@pytest.mark.parametrize("model", ["llama", "moe", "v41"])
def test_a_right_backend_starts_and_says_that_it_was_checked(fault, models, caplog, model):
    with caplog.at_level(logging.INFO), LLM(models[model], **SMALL):
        assert "gemm=doubtful" in caplog.text and "checks against the reference" in caplog.text


@pytest.mark.parametrize(
    ("model", "name", "blame"),
    [
        ("llama", "one width", r"gemm=doubtful has .*test_linear at \(131, 64, 192\): .* times"),
        ("llama", "crash", "gemm=doubtful has .*RuntimeError"),
        ("llama", "scale", r"attention=doubtful has .*at \(6, 2, 32, "),
        ("llama", "nan", "layer_ops=doubtful has .*test_rms_norm"),
        ("llama", "noise", "sampler=doubtful has .*test_each_stage"),
        ("moe", "lost slot", r"or dispatch=doubtful has .*at \(131, 64, 48, 6, 3, "),
        ("v41", "scales", "gemm=doubtful or .*test_quantised_experts"),
        ("v41", "window", "attention=doubtful has .*test_window"),
        ("v41", "sinkhorn", "layer_ops=doubtful has .*test_hyper_connection"),
    ],
)
def test_a_wrong_backend_does_not_start(fault, models, model, name, blame):
    fault(name)
    with pytest.raises(StartupError, match=blame) as error:
        LLM(models[model], **SMALL)
    assert "\n" not in str(error.value)


def test_a_fused_product_is_checked_whole(fault, monkeypatch):
    def doubled(self, *weights, **options):
        run = Gemm.attention_output(self, *weights, **options)
        return lambda x: 2 * run(x)

    monkeypatch.setattr("tests.doubtful.Gemm.attention_output", doubled)
    with pytest.raises(StartupError, match="test_attention_output"):
        LLM(TINY, **SMALL)


def test_a_lack_of_memory_is_not_blamed_on_the_backend(fault, monkeypatch, tiny_llama):
    monkeypatch.setattr("tests.doubtful.Sampler.draw", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(StartupError, match="no memory is left beside the model"):
        LLM(tiny_llama, **SMALL)


def test_only_what_is_unproven_is_checked_and_only_if_wanted(fault, tiny_llama, caplog):
    fault("one width")
    with caplog.at_level(logging.INFO):
        LLM(tiny_llama, **SMALL, self_check=False).close()
        LLM(tiny_llama, **SMALL, plugins={"enabled": []}).close()
        assert "checks against" not in caplog.text
        LLM(tiny_llama, **SMALL, backends={"gemm": "reference"}).close()
        assert "checks against" in caplog.text


@pytest.mark.slow
def test_neither_check_needs_pytest(fault, tiny_llama):
    fault("noise")
    script = f"""
import sys
sys.modules["pytest"] = None
from deepinfer_core.cli import main
flags = ["--accelerator", "cpu", "-m", {str(tiny_llama)!r}]
print(main(["generate", *flags, "Hi"]), main(["plugins", "--check", *flags]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.startswith("error: sampler=doubtful has never been run on")
    assert done.stdout.endswith("result: FAILED\n2 1\n")
    assert "SamplerSuite: FAILED" in done.stdout and "  failed: test_each_stage" in done.stdout
    assert "GemmSuite: passed" in done.stdout and "QuantizedSuite" not in done.stdout
    assert all(
        word in done.stdout for word in ("torch 2.", "chip: ", "doubtful 1.0", "worst error")
    )


def test_the_report_gives_each_suites_outcome(fault, capsys, tiny_llama):
    def report(status, *flags):
        assert main(["plugins", "--check", "--json", "--accelerator", "cpu", *flags]) == status
        printed = json.loads(capsys.readouterr().out)
        assert printed["passed"] == (status == 0)
        return {suite["suite"]: suite for suite in printed["suites"]}

    fault("scales")
    unaffected, wrong = report(0, "-m", str(tiny_llama)), report(1)
    assert len(unaffected) == 4 and len(wrong) == len(SUITES)
    assert all(suite["passed"] for suite in (*unaffected.values(), *wrong.values()))
    assert [name for name, suite in wrong.items() if suite["failed"]] == ["QuantizedSuite"]
    worst, allowed = (wrong["QuantizedSuite"][key] for key in ("worst_error", "tolerance"))
    assert wrong["GemmSuite"]["worst_error"] <= allowed < worst


def test_a_check_of_nothing_does_not_pass(capsys):
    assert main(["plugins", "--check", "--set", "backends.gemm=onedn"]) == 2
    assert "did you mean 'onednn'" in capsys.readouterr().err
