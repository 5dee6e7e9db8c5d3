"""On a GPU, no order of shapes takes more memory than start-up has kept for graphs."""

import json

import pytest
import torch

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.engine.device import graphs
from deepinfer_core.engine.device.graphs import Graphs, padded_prompts, padded_size

pytestmark = pytest.mark.gpu

# Two layers of Llama-3.1-8B: a step's scratch memory is that of one layer, and of the logits.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32_768,
}
PARAMS = SamplingParams(max_tokens=3, seed=0, top_p=0.9, presence_penalty=1, logprobs=5)


def held_by_graphs():
    torch.cuda.empty_cache()
    segments = torch.cuda.memory_snapshot()
    return sum(each["total_size"] for each in segments if any(each["segment_pool_id"]))


@pytest.fixture
def start(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    settings = {"load_format": "dummy", "enable_prefix_caching": False, "batch_invariant": True}
    return lambda **more: LLM(tmp_path, accelerator="nvidia", **settings | more)


def test_every_shape_in_rising_order_fits_a_full_device(start, monkeypatch):
    capture, growth = Graphs._capture, []

    def watched(self, work):
        before = torch.cuda.memory_reserved()
        graph = capture(self, work)
        growth.append(torch.cuda.memory_reserved() - before)
        return graph

    monkeypatch.setattr(Graphs, "_capture", watched)
    with start(gpu_memory_utilization=0.98) as llm:
        settings = llm.engine.settings
        budget = settings.max_num_batched_tokens
        lengths = {padded_prompts(0, tokens, budget) for tokens in range(1, budget + 1)} - {None}
        for length in sorted(lengths):
            for _ in range(2):
                assert llm.generate([[5] * length], PARAMS)[0].error is None
        sizes = {padded_size(count) for count in range(1, settings.max_num_seqs + 1)}
        for count in sorted(sizes):
            assert len(llm.generate([[5]] * count, PARAMS)) == count
        # A step that is no graph must still find its own memory.
        scoring = SamplingParams(max_tokens=1, prompt_logprobs=5)
        assert llm.generate([[5] * budget], scoring)[0].prompt_logprobs[-1]

        assert llm.engine._runner.graphs.enabled
        assert len(growth) >= len(lengths) + 2 * len(sizes)
        assert sum(growth) <= graphs.MAX_SPARE_BYTES // 2


def test_graphs_that_outgrow_their_block_give_it_back(start, monkeypatch, caplog):
    prompts = [[5 + index] * 8 for index in range(256)]
    params = PARAMS.model_copy(update={"max_tokens": 6})
    with start(kv_cache_tokens=32_768) as llm:
        expected = llm.generate(prompts, params)
        assert held_by_graphs() > 256 << 20

    before, reserve = held_by_graphs(), Graphs.reserve
    monkeypatch.setattr(Graphs, "reserve", lambda self, _: reserve(self, 0))
    monkeypatch.setattr(graphs, "MAX_SPARE_BYTES", 1 << 20)
    with start(kv_cache_tokens=32_768) as llm:
        assert llm.generate(prompts, params) == expected
        assert not llm.engine._runner.graphs.enabled and "going on without" in caplog.text
        assert held_by_graphs() <= before
