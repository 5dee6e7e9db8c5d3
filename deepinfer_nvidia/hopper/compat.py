"""The parts of Gluon that have another name in some of the Triton versions that we support."""

from __future__ import annotations

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

# The new names came with 3.8, and 3.9 keeps the old ones only to raise an error.
if hasattr(tma, "async_load"):
    async_load, tma_load = async_copy.async_load, tma.async_load
else:
    async_load, tma_load = async_copy.async_copy_global_to_shared, tma.async_copy_global_to_shared

_SHARED = gl.shared_memory_descriptor
reinterpret = _SHARED.reinterpret if hasattr(_SHARED, "reinterpret") else _SHARED._reinterpret
