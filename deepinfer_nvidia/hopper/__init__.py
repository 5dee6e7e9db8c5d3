"""The costliest kernels as Hopper wants them, in Gluon.

Most split a program into groups of four warps, which do different jobs and hand buffers to each
other through barriers in shared memory. Their twins in `kernels` and `v41`, in plain Triton, serve
other chips, other shapes and the interpreter.
"""
