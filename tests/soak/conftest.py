import pytest

from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """The smaller it is, the more requests pass through everything else."""
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 32}
    return write_checkpoint(tmp_path_factory.mktemp("model"), "LlamaForCausalLM", **shape)


@pytest.fixture(autouse=True)
def no_bytecode(bare_environment, monkeypatch):
    """Under a limit on the size of its files, Python would leave half a .pyc behind."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
