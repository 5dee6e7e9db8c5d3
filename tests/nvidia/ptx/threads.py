"""A group of up to four warps in lockstep. Each register is an array with an item per thread."""

import re
from functools import cache

import numpy as np

TYPES = {"pred": np.dtype(bool), "f32": np.dtype("f4"), "bf16": np.dtype("u2")} | {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in ("bu", "uu", "si")
    for size in (1, 2, 4, 8)
}
# NaN as a float32, and far out of bounds as an address.
UNWRITTEN = 0x7FC1DEAD_7FC1DEAD
HANDLERS = {}


class Fault(Exception):
    """The kernel is wrong, or needs more than the emulator has."""


def require(condition, complaint):
    if not condition:
        raise Fault(complaint)


def instruction(pattern):
    """Register `handler(group, parts, *operands)`. To wait, it returns a test of when to go on."""
    return lambda handler: HANDLERS.setdefault(pattern, handler)


@cache
def _find_handler(opcode):
    for pattern, handler in HANDLERS.items():
        if re.fullmatch(pattern, opcode):
            return handler
    raise Fault("the emulator lacks this instruction")


class Group:
    def __init__(self, program, threads, constants):
        self.program, self.size, self.lanes = program, len(threads), threads % 32
        self.registers = {name: self._everywhere(value) for name, value in constants.items()}
        self.registers |= {"%tid.x": threads, "%laneid": self.lanes}
        self.everyone = self.active = np.ones(self.size, bool)
        # Asynchronous work that has begun, in batches. The last batch is not yet committed.
        self.copies, self.products = [[]], [[]]
        self.current = None

    def _everywhere(self, number):
        return np.full(self.size, number % 2**64, np.uint64)

    def read(self, name, type):
        if name[0] == "!":
            return ~self.read(name[1:], type)
        if (value := self.registers.get(name)) is None:
            literal = re.sub("^0f", "0x", name).rstrip("U")
            number = int(literal, 0) if re.match(r"-?\d", name) else UNWRITTEN
            value = self.registers[name] = self._everywhere(number)
        return _reinterpret(value, TYPES[type])

    def read_all(self, names, type):
        """Return [thread, register]."""
        return np.stack([self.read(name, type) for name in as_list(names)], axis=1)

    def read_uniform(self, name, type="u32"):
        values = self.read(name, type)[self.active]
        require((values == values[0]).all(), f"threads differ in {name}")
        return int(values[0])

    def write(self, name, value):
        if self.active is not self.everyone and name in self.registers:
            value = np.where(self.active, value, _reinterpret(self.registers[name], value.dtype))
        self.registers[name] = value

    def write_all(self, names, values):
        for name, column in zip(as_list(names), values.T.copy(), strict=True):
            self.write(name, column)

    def run(self, code):
        """Yield at each wait. When threads part ways, those that are furthest behind go first."""
        paths = {0: self.everyone}
        while paths:
            live = paths.pop(place := min(paths))
            guard, opcode, parts, operands, self.current = code.instructions[place]
            self.active = self._mask(live & self.read(guard, "pred")) if guard else live
            onward = [(place + 1, live)]
            if self.active is None:
                pass
            elif parts[0] in ("bra", "brx", "ret"):
                onward = [(place + 1, self._mask(live & ~self.active))]
                if parts[0] != "ret":
                    onward.append((self._destination(code, place, *operands), self.active))
            else:
                self.program.executed[opcode] += 1
                if may_go_on := _find_handler(opcode)(self, parts, *operands):
                    yield may_go_on
            for place, threads in onward:
                if threads is not None:
                    paths[place] = self._mask(paths[place] | threads) if place in paths else threads
        require(not any(self.products), "nothing waited for a product")

    def _mask(self, threads):
        return self.everyone if threads.all() else threads if threads.any() else None

    def _destination(self, code, place, label, table=None):
        if table:
            label = code.tables[table][self.read_uniform(label)]
        return min(code.labels[label], key=lambda other: abs(other - place))


def _reinterpret(value, dtype):
    if value.dtype == dtype:
        return value
    if value.itemsize != dtype.itemsize:
        value = value.astype(bool if dtype.kind == "b" else f"u{dtype.itemsize}")
    return value.view(dtype)


def as_list(operand):
    return operand if isinstance(operand, list) else [operand]
