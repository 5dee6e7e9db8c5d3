"""Writes quantised checkpoints as their makers do, with the values that each must stand for.

A writer draws random codes and scales, and lays them out one element at a time or with arithmetic
on whole numbers, so that it shares no trick with the code that reads them.
"""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_checkpoint

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ROUTERS = (".gate", ".router.layer")
STACKS = ("input_linear", "output_linear")


def factors(size, *shape, dtype=torch.float32):
    return (size * (0.5 + torch.rand(shape))).to(dtype)


def spread(groups, size, length, dim=-1):
    return groups.float().index_select(dim, torch.arange(length) // size)


def words(codes, places=range(8)):
    """Pack each eight codes of the last axis. The n-th nibble gets the code at `places[n]`."""
    eights = codes.long().unflatten(-1, (-1, 8))
    return sum(eights[..., place] * 16**nibble for nibble, place in enumerate(places)).int()


def fp8(per, scale="weight_scale", shape=None, dtype=torch.float32):
    def write(*size):
        *stack, rows, columns = size
        height, width = {"tensor": (rows, columns), "channel": (1, columns)}.get(per, per)
        codes = (50 * torch.randn(size)).to(torch.float8_e4m3fn)
        blocks = *stack, -(-rows // height), -(-columns // width)
        scales = factors(0.03 / columns**0.5, *blocks, dtype=dtype)
        values = codes.float() * spread(spread(scales, height, rows, -2), width, columns)
        stored = scales if shape is None else scales.reshape(*stack, *shape(*blocks[-2:]), -1)
        return {".weight": codes, f".{scale}": scales if shape is None else stored[..., 0]}, values

    return write


def fp4_codes(*size):
    codes = torch.randint(16, size)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).byte(), E2M1[codes]


def mxfp4(in_blocks):
    def write(*size):
        pairs, values = fp4_codes(*size)
        exponents = torch.randint(-6, -3, (*size[:-1], size[-1] // 32))
        values, scales = values * spread(2.0**exponents, 32, size[-1]), (exponents + 127).byte()
        if in_blocks:
            return {"_blocks": pairs.unflatten(-1, (-1, 16)), "_scales": scales}, values
        return {".weight_packed": pairs, ".weight_scale": scales}, values

    return write


def nvfp4(modelopt):
    def write(*size):
        pairs, values = fp4_codes(*size)
        scales = factors(100, *size[:-1], size[-1] // 16, dtype=torch.float8_e4m3fn)
        second = factors(0.005 / size[-1] ** 0.5, *size[:-2], 1)
        values = values * spread(scales, 16, size[-1]) * second[..., None]
        if modelopt:
            tensors = {".weight": pairs, ".weight_scale_2": second[..., 0]}
        else:
            tensors = {".weight_packed": pairs, ".weight_global_scale": 1 / second}
        return tensors | {".weight_scale": scales}, values

    return write


def int4(maker, group, *, symmetric=False, act_order=False):
    def write(*size):
        *stack, rows, columns = size
        width = group or columns
        shape = *stack, rows, -(-columns // width)
        codes, scales = torch.randint(16, size), factors(0.25 / columns**0.5, *shape).half()
        zeros = torch.full(shape, 8) if symmetric else torch.randint(16, shape)
        g_idx = (torch.arange(columns) // width).int()
        if act_order:
            g_idx = g_idx[torch.randperm(columns, generator=write.input)]
        values = (codes - zeros[..., g_idx]) * scales[..., g_idx].float()
        if maker == "awq":
            qweight, qzeros = (words(t.T, [0, 2, 4, 6, 1, 3, 5, 7]) for t in (codes, zeros))
            return {".qweight": qweight, ".qzeros": qzeros, ".scales": scales.T}, values
        if maker.startswith("gptq"):
            qzeros = words(zeros.T if maker == "gptq_v2" else zeros.T - 1)
            tensors = {".qweight": words(codes).T, ".qzeros": qzeros, ".scales": scales.T}
            return tensors | {".g_idx": g_idx}, values
        tensors = {".weight_packed": words(codes), ".weight_scale": scales}
        tensors[".weight_shape"] = torch.tensor(size)
        if not symmetric:
            padded = torch.nn.functional.pad(zeros.mT, (0, -rows % 8))
            tensors[".weight_zero_point"] = words(padded).mT
        return tensors | ({".weight_g_idx": g_idx} if act_order else {}), values

    write.input = torch.Generator()
    return write


def compressed(layout, ignore=("lm_head", "re:.*gate$", "re:.*router.*"), **weights):
    group = {"targets": ["Linear", "GraniteMoeParallelExperts"], "weights": weights}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": group},
        "ignore": list(ignore),
        "quantization_status": "compressed",
        "kv_cache_scheme": None,
        "sparsity_config": {},
        "transform_config": {},
    }


@dataclass(frozen=True)
class Variant:
    config: dict
    write: object
    stacks: bool = False
    """Whether its maker quantises a stack of experts."""
    linears: bool = True


def _compressed(layout, write, **weights):
    return Variant(compressed(layout, **weights), write, stacks=not weights.get("actorder"))


def _modelopt(algorithm, write, **more):
    config = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **more}
    return Variant(config, write)


def _gptq(maker, group, **options):
    config = {"quant_method": "gptq", "bits": 4, "group_size": group or -1}
    config |= {"checkpoint_format": maker, "desc_act": options.get("act_order", False)}
    return Variant(config, int4(maker, group, **options))


def _compressed_int4(group, **options):
    weights = {"num_bits": 4, "type": "int", "symmetric": options.get("symmetric", False)}
    weights |= {"strategy": "group" if group else "channel", "group_size": group}
    weights["actorder"] = "group" if options.get("act_order") else None
    return _compressed("pack-quantized", int4("compressed", group, **options), **weights)


_FLOAT8, _FLOAT4 = ({"num_bits": bits, "type": "float"} for bits in (8, 4))
VARIANTS = {
    "fp8 blocks": Variant(
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        fp8((128, 128), "weight_scale_inv", dtype=torch.bfloat16),
        stacks=True,
    ),
    "fp8 tensor": Variant(
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
        fp8("tensor", shape=lambda *_: ()),
        stacks=True,
    ),
    "fp8 tensor by transformers": Variant(
        {"quant_method": "fp8", "weight_block_size": None},
        fp8("tensor", "weight_scale_inv", shape=lambda *_: ()),
        stacks=True,
    ),
    "compressed fp8 tensor": _compressed(
        "float-quantized", fp8("tensor", shape=lambda *_: (1,)), **_FLOAT8
    ),
    "compressed fp8 channel": _compressed(
        "float-quantized", fp8("channel", dtype=torch.bfloat16), **_FLOAT8, strategy="channel"
    ),
    "compressed fp8 blocks": _compressed(
        "float-quantized", fp8((32, 64)), **_FLOAT8, strategy="block", block_structure=[32, 64]
    ),
    "modelopt fp8 tensor": _modelopt("FP8", fp8("tensor", shape=lambda *_: ())),
    "modelopt fp8 channel": _modelopt(
        "FP8_PER_CHANNEL_PER_TOKEN", fp8("channel", shape=lambda rows, _: (rows,))
    ),
    "modelopt fp8 blocks": _modelopt(
        "fp8_pb_wo", fp8((128, 128), shape=lambda down, across: (down, 1, across, 1))
    ),
    "mxfp4": Variant(
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
        mxfp4(in_blocks=True),
        stacks=True,
        linears=False,
    ),
    "compressed mxfp4": _compressed(
        "mxfp4-pack-quantized", mxfp4(in_blocks=False), **_FLOAT4, strategy="group", group_size=32
    ),
    "modelopt nvfp4": _modelopt("NVFP4", nvfp4(modelopt=True), group_size=16),
    "compressed nvfp4": _compressed(
        "nvfp4-pack-quantized", nvfp4(False), **_FLOAT4, strategy="tensor_group", group_size=16
    ),
    "awq": Variant(
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, int4("awq", 32)
    ),
    "gptq": _gptq("gptq", 64),
    "gptq symmetric rows": _gptq("gptq", None, symmetric=True),
    "gptq act-order": _gptq("gptq_v2", 32, act_order=True),
    "compressed int4": _compressed_int4(32, symmetric=True),
    "compressed int4 zeros rows": _compressed_int4(None),
    "compressed int4 act-order": _compressed_int4(32, act_order=True),
}


def write_pair(folder, variant, family="Llama", *, choose=None, extra=None, **config):
    """Return a quantised checkpoint, and a plain one of its values.

    `choose` maps a matrix's name to its writer, or to None. `extra` adds tensors to each.
    """

    def usual(name):
        quantized = variant.stacks if name.endswith(STACKS) else variant.linears
        return variant.write if quantized and not name.endswith((*ROUTERS, "lm_head")) else None

    plain, packed = folder / "plain", folder / "packed"
    for each in (plain, packed):
        each.mkdir(parents=True)
    sizes = {"num_hidden_layers": 1, "moe_intermediate_size": 96, "num_experts": 4} | config
    write_checkpoint(plain, f"{family}ForCausalLM", **sizes)
    tensors, stored = load_file(plain / "model.safetensors"), {}
    torch.manual_seed(len(folder.name))
    for key, values in tensors.items():
        name = key.removesuffix(".weight")
        write = values.dim() > 1 and "embed_tokens" not in name and (choose or usual)(name)
        if not write:
            stored[key] = values
            continue
        if hasattr(write, "input"):  # Matrices that share their input share their act-order.
            write.input.manual_seed(sum(name.rpartition(".")[0].encode()))
        parts, tensors[key] = write(*values.shape)
        parts |= extra(values) if extra else {}
        stored |= {name + end: part.contiguous().clone() for end, part in parts.items()}
    save_file(tensors, plain / "model.safetensors")
    save_file(stored, packed / "model.safetensors")
    described = json.loads((plain / "config.json").read_text())
    described["quantization_config"] = variant.config
    (packed / "config.json").write_text(json.dumps(described))
    return packed, plain
