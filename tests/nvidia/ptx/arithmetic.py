"""Instructions that only touch registers."""

import numpy as np

from tests.nvidia.ptx.threads import TYPES, instruction

# fmt: off
OPERATIONS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs,
    "min": np.fmin, "max": np.fmax, "ex2": np.exp2, "rsqrt": lambda x: 1 / np.sqrt(x),
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
    "gt": np.greater, "ge": np.greater_equal,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(np.float32),
    "mad": lambda a, b, c: a * b + c, "rem": np.fmod,
    "popc": lambda x: np.bitwise_count(x).astype(np.uint32),
}
# fmt: on
ELEMENTWISE = f"({'|'.join(OPERATIONS)})" + r"(\.(rn|lo|full|approx|ftz|xorsign\.abs))*"


def widen(bits):
    """From bfloat16 to float32. A 32-bit item holds two."""
    return (np.ascontiguousarray(bits).view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def narrow(values):
    bits = values.view(np.uint32)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, nearest).astype(np.uint16)


def _apply(parts, values):
    if "xorsign" in parts:
        a, b = values
        return np.copysign(
            OPERATIONS[parts[0]](abs(a), abs(b)), np.copysign(1, a) * np.copysign(1, b)
        )
    return OPERATIONS[parts[0]](*values)


@instruction(ELEMENTWISE + r"\.(pred|f32|[bsu]\d+)")
def elementwise(group, parts, out, *inputs):
    group.write(out, _apply(parts, [group.read(name, parts[-1]) for name in inputs]))


@instruction(ELEMENTWISE + r"\.bf16(x2)?")
def elementwise_bfloat16(group, parts, out, *inputs):
    type = "b16" if parts[-1] == "bf16" else "b32"
    result = _apply(parts, [widen(group.read(name, type)) for name in inputs])
    group.write(out, narrow(result).view(TYPES[type]))


@instruction(r"(mul|mad)\.wide\.[su](16|32)")
def multiply_wide(group, parts, out, a, b, addend="0"):
    type = parts[-1]
    wide = f"{type[0]}{2 * int(type[1:])}"
    product = group.read(a, type).astype(TYPES[wide]) * group.read(b, type)
    group.write(out, product + group.read(addend, wide))


@instruction(r"mul\.hi\.[su]\d+")
def multiply_high(group, parts, out, a, b):
    a, b = group.read(a, parts[-1]), group.read(b, parts[-1])
    group.write(out, (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype))


@instruction(r"sh[lr]\.[bsu]\d+")
def shift(group, parts, out, value, count):
    value = group.read(value, parts[-1])
    # NumPy, like PTX, lets a shift by the whole width push out every bit.
    count = np.minimum(group.read(count, "u32"), 64).astype(value.dtype)
    group.write(out, value << count if parts[0] == "shl" else value >> count)


@instruction(r"bfe\.[su]\d+")
def extract_bits(group, parts, out, value, start, length):
    value, start, length = (group.read(name, parts[-1]) for name in (value, start, length))
    spare = 8 * value.itemsize - length
    group.write(out, value << (spare - start) >> spare)


@instruction(r"prmt\.b32")
def permute_bytes(group, parts, out, low, high, selector):
    nibbles = group.read(selector, "u32")[:, None] >> np.arange(0, 16, 4)
    picked = np.take_along_axis(group.read_all([low, high], "b32").view(np.int8), nibbles & 7, 1)
    group.write(out, np.where(nibbles & 8, picked >> 7, picked).view(np.uint32)[:, 0])


@instruction(r"setp\.(eq|ne|lt|le|gt|ge)\.[bsu]\d+")
def compare(group, parts, out, a, b):
    elementwise(group, parts[1:], out, a, b)


@instruction(r"selp\.\w+")
def select(group, parts, out, a, b, condition):
    a, b = group.read(a, parts[-1]), group.read(b, parts[-1])
    group.write(out, np.where(group.read(condition, "pred"), a, b))


@instruction(r"mov\.\w+|cvta\.param\.u64")
def move(group, parts, out, source):
    type = parts[-1]
    if isinstance(source, list):
        pieces = group.read_all(source, f"b{int(type[1:]) // len(source)}")
        group.write(out, pieces.view(TYPES[type])[:, 0])
    elif isinstance(out, list):
        whole = group.read_all(source, type)
        group.write_all(out, whole.view(f"u{whole.itemsize // len(out)}"))
    else:
        group.write(out, group.read(source, type))


@instruction(r"cvt\.[su]\d+\.[su]\d+")
def convert_integer(group, parts, out, source):
    group.write(out, group.read(source, parts[2]).astype(TYPES[parts[1]]))


@instruction(r"cvt\.f32\.bf16")
def convert_from_bfloat16(group, parts, out, source):
    group.write(out, widen(group.read(source, "bf16")))


@instruction(r"cvt\.rn\.bf16(x2)?\.f32")
def convert_to_bfloat16(group, parts, out, *sources):
    halves = narrow(group.read_all(list(reversed(sources)), "f32"))
    group.write(out, halves.view(f"u{2 * len(sources)}")[:, 0])


@instruction(r"cvt\.sat\.f32\.f32")
def saturate(group, parts, out, source):
    group.write(out, np.fmin(np.fmax(group.read(source, "f32"), 0), 1))


@instruction(r"shfl\.sync\.(bfly|idx|up)\.b32")
def shuffle(group, parts, out, value, operand, _clamp, _members):
    own, operand = group.lanes, group.read(operand, "s32") & 31
    lanes = {"bfly": own ^ operand, "idx": operand, "up": own - operand}[parts[2]]
    threads = np.arange(group.size) - own + np.where(lanes < 0, own, lanes)
    group.write(out, group.read(value, "b32")[threads])


@instruction(r"redux\.sync\.(add|max)\.s32")
def reduce_warps(group, parts, out, value, _members):
    warps = group.read(value, "s32").reshape(-1, 32)
    group.write(out, OPERATIONS[parts[2]].reduce(warps, axis=1, dtype=np.int32).repeat(32))


@instruction(r"elect\.sync")
def elect(group, parts, outs, _members):
    group.write(outs.split("|")[1], group.lanes == 0)
