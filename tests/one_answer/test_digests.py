"""Invariant engines of one version use each other's stored state, so one version has one set of
bits. Never replace the digests of a version that has been released: raise the version instead."""

import json

import pytest

from deepinfer_core.reference import invariant
from tests.one_answer.digests import MODELS, STORED, build, digest, release

DIGESTS = json.loads(STORED.read_text())


@pytest.mark.parametrize("name", MODELS)
def test_the_bits_are_those_of_this_version(name, accelerator, tmp_path):
    command = f"`python -m tests.one_answer.digests {accelerator}`"
    if not any(build(accelerator) in builds for builds in DIGESTS.values()):
        assert accelerator != "cpu"
        pytest.skip(f"no digests for {build(accelerator)}; {command} prints them")
    stored = DIGESTS.get(release(), {}).get(build(accelerator))
    assert stored, f"add what {command} prints to {STORED.name}"
    assert digest(name, accelerator, tmp_path) == stored[name], (
        f"invariant mode's bits have changed: raise the version, and add what {command} prints"
    )


@pytest.mark.parametrize("change", ["tile", "formula"])
def test_other_arithmetic_changes_the_digest(tmp_path, monkeypatch, change):
    if change == "tile":
        monkeypatch.setattr(invariant, "TILE_ROWS", 32)
    else:
        monkeypatch.setattr(
            "deepinfer_core.reference.gemm.silu", lambda x: x * invariant.sigmoid(x)
        )
    stored = DIGESTS[release()]["any CPU"]["llama-float32"]
    assert digest("llama-float32", "cpu", tmp_path) != stored
