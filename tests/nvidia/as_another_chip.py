"""Runs pytest on Hopper with the code that Triton writes for an older chip, and with its tiles.

    python -m tests.nvidia.as_another_chip 80 tests/nvidia/test_conformance.py

PTX for sm_80 or sm_89 is valid on later chips, so only the assembler is told the truth. PTX for
sm_120 is not. That chip has the tiles of these two, with Hopper's dependent launches.
"""

import os
import sys
import tempfile

import pytest
import torch


def pretend(architecture):
    """Kernels must go to a cache of their own: under their names the real chip's are kept."""
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.backends.nvidia.driver import CudaDriver

    from deepinfer_nvidia.kernels.launch import SMALL_SHARED_BYTES

    major, minor = torch.cuda.get_device_capability()
    assemble = CUDABackend.make_cubin

    def make_cubin(backend, ptx, metadata, options, _):
        assert f".target sm_{architecture}\n" in ptx
        assert metadata["shared"] <= SMALL_SHARED_BYTES, metadata["name"]
        return assemble(backend, ptx, metadata, options, 10 * major + minor)

    CUDABackend.make_cubin = make_cubin
    CudaDriver.get_current_target = lambda _: GPUTarget("cuda", architecture, 32)
    torch.cuda.get_device_capability = lambda device=None: divmod(architecture, 10)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        pretend(int(sys.argv[1]))
        sys.exit(pytest.main(sys.argv[2:]))
