"""Runs a grid one program at a time, and a program's groups and copies in a random order."""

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
from tests.nvidia.ptx.threads import Fault, Group, require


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
    descriptors: list
    executed: Counter
    barriers: dict = field(default_factory=dict)
    transfers: list = field(default_factory=list)
    """For each copy under way, the functions that end it."""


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
    """Return the parameters as integers, and the tensors and descriptors that they point to."""
    numbers, tensors, descriptors = [], [], []
    for name, type in launch.kernel.src.signature.items():
        for value in _flatten(launch.arguments.get(name), type):
            if hasattr(value, "block_shape"):
                layout = launch.kernel.metadata.tensordesc_meta[len(descriptors)]
                numbers += [len(descriptors), *value.shape, *value.strides]
                descriptors.append((value.base, layout))
            elif torch.is_tensor(value):
                numbers.append(value.data_ptr())
                tensors.append(value)
            else:
                numbers.append(int(np.float32(value).view("u4") if type == "fp32" else value))
    # Triton adds two pointers to scratch memory.
    return [*numbers, 0, 0], tensors, descriptors


@np.errstate(all="ignore")
def execute(launch, ptx, seed):
    code, (numbers, tensors, descriptors) = parse(ptx), _bind(launch)
    constants = dict(zip(code.parameters, numbers, strict=True), global_smem=SHARED_START)
    memory, chance = Memory.of_tensors(tensors), random.Random(seed)
    for ids in itertools.product(*map(range, launch.grid)):
        for axis, id, count in zip("xyz", ids, launch.grid, strict=True):
            constants |= {f"%ctaid.{axis}": id, f"%nctaid.{axis}": count}
        shared = np.full(-(-launch.kernel.metadata.shared // 16) * 16, POISON, np.uint8)
        memories = {"global": memory, "shared": Memory({SHARED_START: shared})}
        program = Program(code.threads, memories, descriptors, launch.executed)
        threads = np.split(np.arange(code.threads), range(128, code.threads, 128))
        _interleave(program, [Group(program, each, constants) for each in threads], code, chance)


def _interleave(program, groups, code, chance):
    runs = {group: group.run(code) for group in groups}
    waits = dict.fromkeys(groups, lambda: True)
    # Races show when one party is far faster than another. None stands for the copies.
    speeds = {party: 30 ** chance.random() for party in (*groups, None)}
    while waits:
        ready = [group for group in waits if waits[group]()] + [None] * bool(program.transfers)
        if not ready:
            raise Fault(f"deadlock at {[group.current for group in waits]}")
        (group,) = chance.choices(ready, [speeds[party] for party in ready])
        if group is None:
            for end in program.transfers.pop(chance.randrange(len(program.transfers))):
                end()
            continue
        try:
            waits[group] = next(runs[group])
        except StopIteration:
            del waits[group]
        except Exception as error:
            error.add_note(f"at {group.current}")
            raise
    require(not program.transfers, "nothing waited for a copy")
