import shutil
from fnmatch import fnmatch
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from huggingface_hub import constants, errors

from deepinfer_core.api import StartupError, TensorSpec
from deepinfer_core.api.settings import DEFAULT_MODEL
from deepinfer_core.loader import hub
from deepinfer_core.loader.checkpoint import Checkpoint

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def downloads(folder, tmp_path, monkeypatch):
    """Serve `folder` under any name, and list each file fetched with the revision asked for."""
    snapshot, fetched = tmp_path / COMMIT, []
    snapshot.mkdir()
    (folder / "pytorch_model.bin").touch()

    def download(name, *, allow_patterns, revision=None, **_):
        for path in sorted(folder.iterdir()):
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
                fetched.append((path.name, revision))
        return str(snapshot)

    monkeypatch.setattr(hub, "snapshot_download", download)
    return fetched


def set_free_disk(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))


def test_only_the_needed_shards_are_fetched_and_from_the_same_commit(downloads, specs, weights_of):
    small = [("config.json", None), ("model.safetensors.index.json", None)]
    weights_of("owner/model", dummy=True)
    assert downloads == small
    weights_of("owner/model", {"gate.bias": specs["gate.bias"]})
    assert downloads == [*small, *small, ("2.safetensors", COMMIT)]


@pytest.mark.parametrize(
    ("free", "said", "unsaid"),
    [
        (20e9, ['"bfloat16" it would fit, in 16.0 GB', "20.0 GB free", "granite"], "Qwen"),
        (2e9, ["need 32.0 GB of memory", "2.0 GB free", "SmolLM2-360M"], "bfloat16"),
        (1e6, ["1.0 MB free"], "would fit"),
    ],
)
def test_too_little_memory_is_refused_before_the_download(
    downloads, weights_of, monkeypatch, free, said, unsaid
):
    set_free_disk(monkeypatch, 10**12)
    with pytest.raises(StartupError) as error:
        weights_of("owner/model", {"head.weight": TensorSpec((8 * 10**9,))}, free=free)
    assert all(words in str(error.value) for words in said)
    assert unsaid not in str(error.value)
    assert not any(name.endswith(".safetensors") for name, _ in downloads)


def test_disk_counts_mapped_tensors_and_not_what_is_already_there(
    downloads, weights_of, monkeypatch
):
    set_free_disk(monkeypatch, 10**9)
    table = {"table.weight": TensorSpec((10**11,), "F8_E4M3", on_host=True)}
    with pytest.raises(StartupError, match=r"100\.0 GB of disk, and 1\.0 GB is free.*SmolLM2-360M"):
        weights_of("owner/model", table)
    weights_of("owner/model")
    set_free_disk(monkeypatch, 0)
    weights_of("owner/model")


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (errors.RepositoryNotFoundError, "no such folder, and the Hub has no such model"),
        (errors.GatedRepoError, "gated.*hf auth login"),
        (errors.HfHubHTTPError, "HTTP status 503"),
    ],
)
def test_hub_errors_are_one_line(monkeypatch, kind, cause):
    error = kind("many\nlines", response=MagicMock(status_code=503, headers={}))
    monkeypatch.setattr(hub, "snapshot_download", MagicMock(side_effect=error))
    with pytest.raises(StartupError, match=cause) as raised:
        Checkpoint.open("owner/model")
    assert "\n" not in str(raised.value)


def test_offline_the_cache_serves_what_it_has(folder, tmp_path, tensors, weights_of, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--owner--model"
    shutil.copytree(folder, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    assert torch.equal(weights_of("owner/model").load("gate.bias"), tensors["gate.bias"])

    (repository / "snapshots" / COMMIT / "1.safetensors").unlink()
    with pytest.raises(StartupError, match=r"1\.safetensors.*out of reach"):
        weights_of("owner/model")
    with pytest.raises(StartupError, match=r"^[^\n]*out of reach.*510 GB.*SmolLM2.*$"):
        Checkpoint.open(DEFAULT_MODEL)
