"""NVIDIA GPUs for deepinfer: the CUDA platform, and Triton kernels behind every backend."""
