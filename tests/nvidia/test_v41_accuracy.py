"""A V4.1 that is wide enough for every one of Hopper's kernels errs no more than with their twins.

`pytest -s` prints the errors.
"""

from unittest.mock import patch

import pytest
import torch

if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
    pytest.skip("needs a Hopper GPU", allow_module_level=True)

from deepinfer_nvidia.csrc.driver import Module
from deepinfer_nvidia.kernels.launch import is_hopper
from tests.deepseek_v41.support import OneSequence, by_hand
from tests.deepseek_v41.test_other_shapes import BARE, write_shape

WIDE = BARE | {
    "hidden_size": 512,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 256,
    "o_lora_rank": 64,
    "o_groups": 8,
    "sliding_window": 128,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 256,
    "candidate_source_layer_id": 1,
    "candidate_topk_blocks": 48,
    "candidate_block_size": 8,
    "moe_intermediate_size": 256,
    "n_routed_experts": 16,
    "num_experts_per_tok": 6,
    "swiglu_limit": 10,
}
KERNELS = {
    *("fp8_matmul", "fp8_rows", "fp8_norm", "sparse_attention", "index_scores"),
    *("mix_streams", "finish_connection", "biased_router", "hopper_linear"),
}
PROMPTS = torch.randint(512, (32, 512), generator=torch.Generator().manual_seed(0)).tolist()


def run(folder, **settings):
    """Return the logits of all the prompts' tokens, and the CUDA kernels that made them."""
    sizes = {"max_model_len": 1024, "max_num_batched_tokens": 512, "kv_cache_tokens": 1024}
    with (
        by_hand(folder, accelerator="nvidia", self_check=False, **sizes, **settings) as model,
        patch.object(Module, "launch", autospec=True, side_effect=Module.launch) as launch,
    ):
        logits = torch.stack([OneSequence(model).logits(prompt) for prompt in PROMPTS])
    return logits.double(), {call.args[1] for call in launch.call_args_list}


def test_the_error_of_the_logits_does_not_grow(tmp_path):
    folder = write_shape(tmp_path, WIDE)
    ours, kernels = run(folder)
    assert kernels >= KERNELS
    is_hopper.cache_clear()
    try:
        with patch.object(torch.cuda, "get_device_capability", return_value=(8, 9)):
            twin, kernels = run(folder)
    finally:
        is_hopper.cache_clear()
    assert not kernels
    exact, _ = run(folder, dtype="float32")

    # Each prompt is one sample of the difference.
    errors = [(each - exact).square().mean((1, 2)).sqrt() for each in (ours, twin)]
    growth = (errors[0] - errors[1]) / errors[1].mean()
    noise = growth.std() / len(growth) ** 0.5
    print(
        f"RMS error of logits of {exact.std():.3f}: {errors[0].mean():.5f}, and with the twins"
        f" {errors[1].mean():.5f}: {growth.mean():+.2%}, with a standard error of {noise:.2%}"
    )
    assert noise < 0.005 and growth.mean() < 3 * noise
    assert errors[1].mean() < 0.3 * exact.std()
