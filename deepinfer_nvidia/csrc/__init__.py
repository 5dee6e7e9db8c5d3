"""Hopper's costliest kernels, in CUDA C++ that NVRTC compiles on first use.

They need what Triton does not give: tiles of any width, loads that a cluster shares, and loads
that begin before the previous kernel has ended. Their twins in `kernels`, in plain Triton, serve
other chips, other shapes and the interpreter.
"""
