"""gpt-oss as it is released: MXFP4 experts in stacks, whose gate and up rows alternate."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import StartupError
from tests.models.families import FAMILIES
from tests.models.support import assert_agrees

SKIPPED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
SMALL = {"max_num_seqs": 2, "kv_cache_tokens": 256}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Return the folders of floats and of MXFP4, and transformers' model of the latter."""
    plain, packed = (tmp_path_factory.mktemp(name) for name in ("plain", "packed"))
    family = FAMILIES["gpt_oss"]
    oracle = replace(family, config=family.config | {"intermediate_size": 64}).write(plain)
    tensors = oracle.state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, columns, rows = (stack := tensors.pop(name)).shape
        blocks = torch.randint(256, (count, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, packed / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": SKIPPED}
    (packed / "config.json").write_text(json.dumps(config))
    return plain, packed, oracle


def test_it_gives_the_scores_of_transformers_unpacking(checkpoints, accelerator):
    _, folder, oracle = checkpoints
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, prompt_logprobs=0)
    results = {}
    for dtype in ("float32", "bfloat16"):
        with LLM(folder, accelerator=accelerator, dtype=dtype, **SMALL) as llm:
            [results[dtype]] = llm.generate(list(range(40)), params)
    assert_agrees(oracle, [results["float32"]])
    # Only in bfloat16 do the weights stay packed. Its rounding may change a few picks of experts.
    exact, packed = (
        torch.tensor([at[token] for token, at in enumerate(result.prompt_logprobs) if at])
        for result in results.values()
    )
    assert 0 < (exact - packed).abs().median() < 0.1 * exact.std()


def test_another_quantisation_of_its_experts_is_refused(checkpoints):
    with pytest.raises(
        StartupError, match="gate_up_proj can be quantised only by the method mxfp4"
    ):
        LLM(checkpoints[0], accelerator="cpu", quantization="fp8", **SMALL)
