"""Compiles the CUDA sources of this folder, and keeps the results in Triton's disk cache."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc
from triton.runtime.cache import get_cache_manager

FOLDER = Path(__file__).parent
GENERATED = "wgmma.cuh"
# With fused multiply-adds left to the compiler, two variants of a kernel might round differently.
OPTIONS = "-arch=sm_90a", "-std=c++17", "-default-device", "-fmad=false"
# NVRTC's own cache takes 30 ms to find a kernel, and a short job uses dozens. Before this version
# there is no such cache, and the option that turns it off is an error.
FIRST_WITH_CACHE = 12, 9


def checked(returned: tuple[Any, ...]) -> Any:
    """Unpack what a function of `cuda.bindings` returns: a status, and perhaps a value."""
    status, *values = returned
    if status:
        raise RuntimeError(f"CUDA reports {status.name}")
    return values[0] if values else None


def compile_source(file: str, constants: Mapping[str, int], widths: Iterable[int]) -> bytes:
    """Return machine code. `widths` are the numbers of columns of the source's products."""
    sources = {**_sources(file), GENERATED: "".join(map(_wgmma, sorted(set(widths))))}
    version = nvrtc.nvrtcVersion()
    options = [*OPTIONS, "--no-cache"] if version[1:] >= FIRST_WITH_CACHE else [*OPTIONS]
    options += (f"-D{name}={value:d}" for name, value in constants.items())
    key = hashlib.sha256(repr((version, options, sources)).encode())
    kept = get_cache_manager(key.hexdigest())
    path = kept.get_file("cubin") or kept.put(_compile(sources, options), "cubin")
    return Path(path).read_bytes()


@cache
def _sources(file: str) -> Mapping[str, str]:
    """Return the text of a file, and then of all that it includes."""
    sources = {file: (FOLDER / file).read_text()}
    for header in re.findall(r'^#include "(.+)"', sources[file], re.MULTILINE):
        if header != GENERATED:
            sources |= _sources(header)
    return sources


def _compile(sources: Mapping[str, str], options: list[str]) -> bytes:
    (file, *headers), (source, *texts) = sources, (text.encode() for text in sources.values())
    names = [header.encode() for header in headers]
    program = checked(nvrtc.nvrtcCreateProgram(source, file.encode(), len(names), texts, names))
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
    bfloat16, float16, fp8 = (
        f"{{ .reg .pred adds; setp.ne.b32 adds, %{n}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{inner}.f32.{kind}.{kind} {{{sums}}}"
        for inner, kind in ((16, "bf16"), (16, "f16"), (32, "e4m3"))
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
DEVICE void multiply_float16(float (&sums)[{n}], const u32* a, u64 b, int adds) {{
  asm volatile("{float16}, {{{fragment}}}, %{n + 1}, adds, 1, 1, 0; }}"
               : {outputs} : {from_registers});
}}
DEVICE void multiply_fp8(float (&sums)[{n}], const u32* a, u64 b, int adds) {{
  asm volatile("{fp8}, {{{fragment}}}, %{n + 1}, adds, 1, 1; }}" : {outputs} : {from_registers});
}}
DEVICE void multiply_fp8(float (&sums)[{n}], u64 a, u64 b, int adds) {{
  asm volatile("{fp8}, %{n + 1}, %{n + 2}, adds, 1, 1; }}"
               : {outputs} : "r"(adds), "l"(a), "l"(b));
}}
"""
