import torch

from deepinfer_core import LLM, SamplingParams

BACKENDS = dict.fromkeys(("attention", "gemm", "layer_ops", "sampler"), "torch_npu")
SMALL = {"max_num_seqs": 4, "max_model_len": 512, "max_num_batched_tokens": 160}


def start(folder, plugins=None, **settings):
    plugins = plugins or {"enabled": ["ascend"]}
    return LLM(folder, plugins=plugins, **SMALL | {"accelerator": "ascend"} | settings)


def prompts(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, 256, (n,), generator=generator).tolist() for n in lengths]


def sampled(max_tokens=12, **more):
    return SamplingParams(max_tokens=max_tokens, seed=7, ignore_eos=True, **more)
