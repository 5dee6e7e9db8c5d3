"""Runs a grid one program at a time, and a program's groups in a random order."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
from triton.compiler import CompiledKernel

from tests.nvidia.ahead_of_time import replace_launches
from tests.nvidia.ptx import arithmetic, asynchrony, matrices  # noqa: F401 (their instructions)
from tests.nvidia.ptx.memory import POISON, SHARED_START, Memory
from tests.nvidia.ptx.parsing import parse
from tests.nvidia.ptx.threads import Fault, Group


@dataclass
class Launch:
    kernel: CompiledKernel
    grid: tuple[int, int, int]
    arguments: dict
    executed: Counter = field(default_factory=Counter)
    """How often a group has run each opcode."""


@dataclass
class Program:
    """What the groups of one program share."""

    threads: int
    memories: dict[str, Memory]
    executed: Counter
    barriers: dict = field(default_factory=dict)


def emulate_launches(launches, seed=0):
    """From now on Triton's kernels run here, and each `Launch` is added to the list."""

    def emulate(kernel, grid, arguments):
        launches.append(Launch(kernel, (*grid, 1, 1)[:3], arguments))
        execute(launches[-1], kernel.asm["ptx"], seed)

    replace_launches(90, emulate)


def _flatten(value, type):
    if isinstance(type, tuple):
        return [leaf for pair in zip(value, type, strict=True) for leaf in _flatten(*pair)]
    return [] if type == "constexpr" else [value]


def _bind(launch):
    """Return the parameters as integers, and the tensors that they point to."""
    numbers, tensors = [], []
    for name, type in launch.kernel.src.signature.items():
        for value in _flatten(launch.arguments.get(name), type):
            if torch.is_tensor(value):
                numbers.append(value.data_ptr())
                tensors.append(value)
            else:
                numbers.append(int(np.float32(value).view("u4") if type == "fp32" else value))
    # Triton adds two pointers to scratch memory.
    return [*numbers, 0, 0], tensors


@np.errstate(all="ignore")
def execute(launch, ptx, seed):
    code, (numbers, tensors) = parse(ptx), _bind(launch)
    constants = dict(zip(code.parameters, numbers, strict=True), global_smem=SHARED_START)
    memory, chance = Memory.of_tensors(tensors), random.Random(seed)
    for ids in itertools.product(*map(range, launch.grid)):
        for axis, id, count in zip("xyz", ids, launch.grid, strict=True):
            constants |= {f"%ctaid.{axis}": id, f"%nctaid.{axis}": count}
        shared = np.full(-(-launch.kernel.metadata.shared // 16) * 16, POISON, np.uint8)
        memories = {"global": memory, "shared": Memory({SHARED_START: shared})}
        program = Program(code.threads, memories, launch.executed)
        threads = np.split(np.arange(code.threads), range(128, code.threads, 128))
        _interleave([Group(program, each, constants) for each in threads], code, chance)


def _interleave(groups, code, chance):
    runs = {group: group.run(code) for group in groups}
    waits = dict.fromkeys(groups, lambda: True)
    # Races show when one group is far faster than another.
    speeds = {group: 30 ** chance.random() for group in groups}
    while waits:
        ready = [group for group in waits if waits[group]()]
        if not ready:
            raise Fault(f"deadlock at {[group.current for group in waits]}")
        (group,) = chance.choices(ready, [speeds[group] for group in ready])
        try:
            waits[group] = next(runs[group])
        except StopIteration:
            del waits[group]
        except Exception as error:
            error.add_note(f"at {group.current}")
            raise
