"""Engines whose layers a test can reach, and the comparison with transformers."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest.mock import patch

import torch

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import BuildContext
from deepinfer_core.layers import CausalLM, LayeredArchitecture

TOLERANCE = 2e-3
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


def assert_agrees(oracle, results):
    """One pass over prompt and output shows what greedy decoding would have chosen at each step."""
    for result in results:
        prompt, output = result.prompt_token_ids, result.outputs[0]
        ids = torch.tensor(prompt + output.token_ids)
        with torch.inference_mode():
            logprobs = oracle(input_ids=ids[None, :-1]).logits[0].log_softmax(dim=-1)
        expected = logprobs.gather(1, ids[1:, None])[:, 0]

        assert output.token_ids == logprobs[len(prompt) - 1 :].argmax(dim=-1).tolist()
        scored = zip((result.prompt_logprobs or [])[1:], prompt[1:], strict=False)
        ours = torch.tensor([at[token] for at, token in scored] + output.token_logprobs)
        first = 0 if result.prompt_logprobs else len(prompt) - 1
        torch.testing.assert_close(ours, expected[first:], atol=TOLERANCE, rtol=0)
