"""Sleep and an update, on a double of torch-npu."""

import pytest

from tests.ascend.support import start
from tests.support.rollouts import answers, tensors_of


@pytest.mark.usefixtures("torch_npu")
def test_graphs_are_captured_again_after_sleep(tiny_llama):
    with start(tiny_llama, enable_prefix_caching=False) as llm:
        expected = answers(llm)
        llm.sleep(level=2)
        llm.update_weights(tensors_of(tiny_llama))
        llm.wake_up()
        replays = llm.stats()["graph_replays"]
        assert answers(llm) == expected
        assert llm.stats()["graph_replays"] > replays
