from contextlib import contextmanager

import pytest

from deepinfer_core import LLM
from tests.spec.checkpoints import write_dspark, write_qwen3


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return write_qwen3(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="session")
def dspark(tmp_path_factory, qwen3):
    return write_dspark(tmp_path_factory.mktemp("dspark"), qwen3)


@pytest.fixture
def start(install_plugin):
    """Return a function that starts an invariant engine, which must end with its pages free."""
    install_plugin("foresight", "tests.spec.foresight")
    install_plugin("replaying", "tests.support.graphs")

    @contextmanager
    def start(model, accelerator="cpu", plugins=None, **settings):
        defaults = {"batch_invariant": True, "max_num_seqs": 8, "kv_cache_tokens": 2048}
        # outlines is the quicker to start.
        plugins = {"structured": {"engine": "outlines"}} | (plugins or {"spec": {"method": "none"}})
        with LLM(model, accelerator=accelerator, plugins=plugins, **defaults | settings) as llm:
            yield llm
            stats = llm.stats()
        assert stats["free_pages"] == stats["total_pages"]

    return start
