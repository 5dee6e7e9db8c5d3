"""A double of torch-npu on the CPU. It computes real results, and refuses what the operators'
documentation rules out. Whatever that leaves undefined is NaN."""

import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import torch

from . import hccl, npu
from .operators import *  # noqa: F403

sys.modules["torch_npu._C"] = SimpleNamespace()
sys.modules["torch_npu._C._distributed_c10d"] = hccl

# What torch-npu adds to PyTorch itself. Closing the stack takes it away again.
additions = ExitStack()
additions.enter_context(patch.object(torch.Tensor, "pin_memory", npu.pin_memory))
_aten = torch.library.Library("aten", "IMPL")
_aten.impl("mm.dtype", lambda a, b, dtype: (a.float() @ b.float()).to(dtype), "CPU")
additions.callback(_aten._destroy)
