import pytest

from tests.support.checkpoints import write_checkpoint


@pytest.fixture(autouse=True)
def linked(install_plugin):
    install_plugin("linked", "tests.offload.linked")


@pytest.fixture(scope="package")
def moe(tmp_path_factory):
    """With an odd number of layers, the last and the first have the same slot."""
    folder = tmp_path_factory.mktemp("five-layers")
    return write_checkpoint(folder, "Qwen3MoeForCausalLM", num_hidden_layers=5)
