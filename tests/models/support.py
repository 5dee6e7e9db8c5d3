"""Engines whose layers a test can reach."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest.mock import patch

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import BuildContext
from deepinfer_core.layers import CausalLM, LayeredArchitecture

SMALL = {"max_num_seqs": 2, "kv_cache_tokens": 256, "enable_prefix_caching": False}


@dataclass
class Loaded:
    llm: LLM
    model: CausalLM
    context: BuildContext

    def reload(self, other):
        """Take the weights of another engine's checkpoint."""
        with self.context.platform.activate():
            return self.model.reload(replace(self.context, weights=other.context.weights))


@contextmanager
def start_loaded(folder, **settings):
    build, built = LayeredArchitecture.build, []

    def noting(architecture, context):
        built.append((build(architecture, context), context))
        return built[-1][0]

    with patch.object(LayeredArchitecture, "build", noting):
        llm = LLM(folder, **SMALL | settings)
    with llm:
        yield Loaded(llm, *built[0])


def answers(llm):
    params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
    outputs = [result.outputs[0] for result in llm.generate([[5, 6, 7, 8, 9], [3]], params)]
    return [(output.token_ids, output.token_logprobs) for output in outputs]
