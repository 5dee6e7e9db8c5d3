"""Compiles the CUDA sources of this folder. NVRTC keeps its results in the driver's disk cache."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

FOLDER = Path(__file__).parent
# With fused multiply-adds left to the compiler, two variants of a kernel might round differently.
OPTIONS = "-arch=sm_90a", "-std=c++17", "-default-device", "-fmad=false", f"-I{FOLDER}"


def checked(returned: tuple[Any, ...]) -> Any:
    """Unpack what a function of `cuda.bindings` returns: a status, and perhaps a value."""
    status, *values = returned
    if status:
        raise RuntimeError(f"CUDA reports {status.name}")
    return values[0] if values else None


def compile_source(file: str, constants: Mapping[str, int], widths: Iterable[int]) -> bytes:
    """Return machine code. `widths` are the numbers of columns of the source's products."""
    source, header = (FOLDER / file).read_bytes(), "".join(map(_wgmma, set(widths))).encode()
    program = checked(nvrtc.nvrtcCreateProgram(source, file.encode(), 1, [header], [b"wgmma.cuh"]))
    options = [*OPTIONS, *(f"-D{name}={value:d}" for name, value in constants.items())]
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])[0]:
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"{file} does not compile:\n{log.decode()}")
        cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        checked(nvrtc.nvrtcDestroyProgram(program))


def _wgmma(columns: int) -> str:
    """Write `sums = a @ b.T`, or `+=`. C++ has no way to list a varying number of registers."""
    n = columns // 2
    outputs = ", ".join(f'"+f"(sums[{index}])' for index in range(n))
    sums = ", ".join(f"%{index}" for index in range(n))
    fragment = ", ".join(f"%{n + 2 + index}" for index in range(4))
    from_registers = '"r"(adds), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])'
    bfloat16, fp8 = (
        f"{{ .reg .pred adds; setp.ne.b32 adds, %{n}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{inner}.f32.{kind}.{kind} {{{sums}}}"
        for inner, kind in ((16, "bf16"), (32, "e4m3"))
    )
    return f"""
DEVICE void multiply_shared(float (&sums)[{n}], u64 a, u64 b, int adds) {{
  asm volatile("{bfloat16}, %{n + 1}, %{n + 2}, adds, 1, 1, 0, 0; }}"
               : {outputs} : "r"(adds), "l"(a), "l"(b));
}}
template <int TRANSPOSED>
DEVICE void multiply_registers(float (&sums)[{n}], const u32* a, u64 b, int adds) {{
  asm volatile("{bfloat16}, {{{fragment}}}, %{n + 1}, adds, 1, 1, %{n + 6}; }}"
               : {outputs} : {from_registers}, "n"(TRANSPOSED));
}}
DEVICE void multiply_fp8(float (&sums)[{n}], const u32* a, u64 b, int adds) {{
  asm volatile("{fp8}, {{{fragment}}}, %{n + 1}, adds, 1, 1; }}" : {outputs} : {from_registers});
}}
"""
