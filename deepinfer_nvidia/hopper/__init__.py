"""DeepSeek-V4.1's costliest kernels as Hopper wants them, in Gluon.

Each program stays on its multiprocessor and splits into groups of four warps, which do different
jobs and hand buffers to each other through barriers in shared memory. Their twins in `v41`, in
plain Triton, serve other chips, other shapes and the interpreter.
"""
