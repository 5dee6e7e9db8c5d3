"""Runs the PTX that Triton compiles for Hopper on the CPU.

Triton's interpreter never sees what the compiler made of a kernel. This does, for just the
instructions that our kernels use. It raises `Fault` for any other, and for an access out of bounds
or alignment, an operand that changes under a running product, and a deadlock.
Memory that a copy has yet to fill reads as NaN.

It does not see a missing fence, a race among the four warps of a group, or what the assembler does.
Sums have the chip's order, but tensor cores and approximate functions may round otherwise.
"""

from tests.nvidia.ptx.launcher import emulate_launches
from tests.nvidia.ptx.threads import Fault

__all__ = ["Fault", "emulate_launches"]
