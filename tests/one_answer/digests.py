"""Digests of invariant mode's bits. Run this module to print them, as digests.json has them:

    python -m tests.one_answer.digests cpu
    python -m tests.one_answer.digests nvidia

A GPU's digests are of the very bits, and hold for one architecture, PyTorch and Triton. A CPU's
bits also depend on its maker and instructions. So there every operation that the engine calls is
carried out in a way that no CPU or library can change, and the shapes of the products, by which a
library picks its kernels, join the digest. It then changes whenever the engine asks for other
arithmetic, which is the part that deepinfer's version stands for.
"""

import hashlib
import json
import sys
import tempfile
import tomllib
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from deepinfer_core import LLM, SamplingParams
from tests.deepseek_v41.support import TINY
from tests.one_answer.wide import WIDE, idle_sources, write_wide
from tests.support.checkpoints import write_checkpoint

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).with_suffix(".json")
MODELS = {
    "llama-float32": ("LlamaForCausalLM", "float32"),
    "qwen3-moe-bfloat16": ("Qwen3MoeForCausalLM", "bfloat16"),
    "deepseek-v41": (None, "auto"),
}
SMALL = {"max_model_len": 320, "max_num_seqs": 1, "kv_cache_tokens": 512}
PARAMS = SamplingParams(max_tokens=2, seed=1, top_p=0.9, repetition_penalty=1.2, ignore_eos=True)
# Longer than a block of keys, so that the order in which blocks are folded counts.
PROMPT_TOKENS = {"cpu": 70, "nvidia": 300}
NARROW = torch.float32, torch.bfloat16, torch.float16
aten = torch.ops.aten


class PortableArithmetic(TorchDispatchMode):
    """Computes in float64 and rounds. Products, where many terms cancel, are summed in order."""

    def __init__(self):
        super().__init__()
        self.products = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            if (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
                return parts
        if func.is_view or not any(map(_is_narrow, tree_leaves(args))):
            return func(*args, **kwargs)
        wide_args, wide_kwargs = tree_map(_widen, (args, kwargs))
        result = func(*args, **kwargs)
        if func in (aten.mm.default, aten.bmm.default):
            self.products.add(tuple(tuple(each.shape[-2:]) for each in args))
            wide = _product(*wide_args)
        elif all(_is_narrow(t) or not t.is_floating_point() for t in _tensors((args, result))):
            assert "mm" not in func.name().replace("cumm", ""), f"{func} needs summing in order"
            wide = func(*wide_args, **wide_kwargs)
        else:  # It only converts or moves values, to or from another type.
            return result
        for narrow, exact in zip(_tensors(result), _tensors(wide), strict=True):
            narrow.copy_(exact)
        return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_narrow(value):
    return isinstance(value, torch.Tensor) and value.dtype in NARROW


def _widen(value):
    if _is_narrow(value):
        return value.double()
    if isinstance(value, torch.Tensor):
        return value.clone()  # The operation runs twice, and may write to it.
    return torch.float64 if isinstance(value, torch.dtype) and value in NARROW else value


def _product(left, right):
    """Each term is exact in float64, so fused multiply-adds would change nothing either."""
    left, right = left.numpy(), right.numpy()
    total = np.zeros((*left.shape[:-1], right.shape[-1]))
    for inner in range(left.shape[-1]):
        total += left[..., :, inner, None] * right[..., None, inner, :]
    return torch.from_numpy(total)


def _numbers(name, count):
    """Whole numbers that no library's generator has a part in."""
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(count), np.int8).astype(np.int64)


def _write_model(folder, name):
    """Return the settings that run it."""
    if name in WIDE:
        return write_wide(folder, name)
    architecture, dtype = MODELS[name]
    if architecture is None:
        return {"model": TINY}
    file = write_checkpoint(folder, architecture) / "model.safetensors"
    tensors = {}
    for key, random in load_file(file).items():
        values = torch.from_numpy(_numbers(key, random.numel())).view(random.shape) / 512
        tensors[key] = 1 + values if "norm" in key else values
    save_file(tensors, file)
    return {"model": folder, "dtype": dtype}


def digest(name, accelerator, backend="reference"):
    length = PROMPT_TOKENS[accelerator] // (3 if name == "deepseek-v41" else 1)  # It is deep.
    prompt = (_numbers("prompt", length) % 100 + 5).tolist()
    params = PARAMS.model_copy(update={"logprobs": 2, "prompt_logprobs": 0})
    settings = SMALL | {"accelerator": accelerator, "batch_invariant": True}
    portable = PortableArithmetic()
    if accelerator == "cpu":
        settings["backends"] = dict.fromkeys(("attention", "gemm", "layer_ops", "sampler"), backend)
    with tempfile.TemporaryDirectory() as folder:
        settings |= _write_model(Path(folder), name)
        with portable if accelerator == "cpu" else nullcontext(), LLM(**settings) as llm:
            [result] = llm.generate([prompt], params)
    [output] = result.outputs
    assert bool(portable.products) == (accelerator == "cpu" and backend == "reference")
    bits = [result.prompt_logprobs, output.token_ids, output.token_logprobs, output.top_logprobs]
    assert "nan" not in repr(bits)
    return hashlib.sha256(repr([bits, sorted(portable.products)]).encode()).hexdigest()[:16]


def gpu_digests(names, each=map):
    """Return them by name, and the CUDA sources that none has reached."""
    digests, idle = zip(*each(_on_gpu, names), strict=True)
    return dict(zip(names, digests, strict=True)), set.intersection(*idle)


def _on_gpu(name):
    with idle_sources() as idle:
        return digest(name, "nvidia"), idle


def release():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"].split("+")[0]


def build(accelerator):
    """Return what, besides deepinfer's version, the digests hold for."""
    if accelerator == "cpu":
        return "any CPU"
    major, minor = torch.cuda.get_device_capability()
    return f"sm_{major}{minor}, torch {torch.__version__}, triton {version('triton')}"


if __name__ == "__main__":
    [accelerator], idle = sys.argv[1:], ()
    if accelerator == "cpu":
        digests = {name: digest(name, "cpu") for name in MODELS}
        digests["avx"] = digest("llama-float32", "cpu", "avx")
    else:
        # Most of the time goes into compiling kernels.
        with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
            digests, idle = gpu_digests([*MODELS, *WIDE], pool.map)
    print(json.dumps({release(): {build(accelerator): digests}}, indent=2))
    if idle:
        sys.exit(f"no digest covers {', '.join(sorted(idle))}")
