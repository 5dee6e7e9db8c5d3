"""Hopper's FP8 products: what their layouts lose, and the kernel itself on a GPU."""

from unittest import mock

import pytest
import torch
from torch.nn.functional import silu

from deepinfer_core.api import Weight
from deepinfer_core.reference.quantize import round_to, weight_values

pytest.importorskip("triton")

from deepinfer_nvidia.csrc import fp8_matmul, fp8_weights
from deepinfer_nvidia.kernels.experts import list_picks
from deepinfer_nvidia.kernels.launch import is_hopper
from deepinfer_nvidia.v41.fp8_rows import to_fp8_rows
from deepinfer_nvidia.v41.matmul import PackedProduct

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def uneven_weight(format, *shape, spread=1.0, device="cpu"):
    """As in trained weights, rows and columns have sizes of their own, and a few stand out.

    `spread` is the deviation of each, in binades.
    """
    *stack, rows, columns = shape
    with torch.device(device):
        scaled = *stack, rows if format == "fp4" else -(-rows // 32), columns // 32
        exponents = torch.randn(*scaled[:-1], 1) + torch.randn(columns // 32)
        exponents = spread * (exponents + torch.randn(scaled) / 2 + 5 * (torch.rand(scaled) < 0.01))
        scales = (exponents + (119 if format == "fp4" else 114)).round().clamp(1, 200).byte()
        if format == "fp4":
            return Weight(torch.randint(256, (*stack, rows, columns // 2)).byte(), format, scales)
        codes = (60 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
        return Weight(codes.view(torch.uint8), format, scales)


def uneven_rows(rows, width, device=DEVICE):
    """A few channels are a hundred times the others, and tokens differ in size too."""
    with torch.device(device):
        channels = torch.randn(width).exp2() * (1 + 99 * (torch.rand(width) < 0.003))
        return (torch.randn(rows, width) * channels * torch.randn(rows, 1).exp2() / 4).bfloat16()


def as_fp8(codes):
    return codes.contiguous().view(torch.float8_e4m3fn).double()


def as_multiplied(packed, bits, gated):
    """Return [matrices, outputs, inner] as the kernel's threads read them, in the order of x."""
    matrices, _, steps, _ = packed.shape
    slabs = (
        packed.unflatten(-1, (4, -1)).transpose(2, 3).reshape(matrices, -1, steps, 256 * bits + 64)
    )
    pieces = slabs[..., :-64].unflatten(-1, (bits // 2, 8, 4, 4, 4))  # [piece, r, c, word, byte]
    words = slabs[..., -64:].contiguous().view(torch.int32).unflatten(-1, (8, 2))
    factors = (words & 0x7F800000).view(torch.float32)
    values = torch.empty(matrices, slabs.shape[1], 2, 8, steps, 4, 2, 4, 4, dtype=torch.float64)
    for instruction in range(4):
        for operand in range(4):
            half, second = operand % 2, operand // 2
            if bits == 8:
                own = as_fp8(pieces[..., instruction, :, :, operand, :])
            else:
                word = pieces[..., half, :, :, instruction, :].contiguous().view(torch.int32)
                distances = words[..., half, None, None] >> 5 * torch.arange(4)[:, None] & 31
                sizes = MAGNITUDES[word >> 16 * second + 4 * torch.arange(4) & 7]
                own = (sizes * 2.0 ** (6 - distances)).to(torch.float8_e4m3fn).double()
                own *= 1 - 2 * (word >> 8 * torch.arange(4) + 7 - 4 * second & 1)
            own = own * factors[..., half, None, None]
            values[:, :, half, :, :, instruction, second] = own.transpose(2, 3)
    values = values.view(matrices, -1, 2, 2, 4, 2, steps * 128)  # [unit, slab, half, t, e]
    order = (0, 3, 1, 4, 2, 5, 6) if gated else (0, 1, 4, 2, 3, 5, 6)
    return values.permute(order).reshape(matrices, -1, steps * 128)


def in_channel_order(values):
    return values.unflatten(-1, (-1, 8, 4, 4)).transpose(-3, -2).flatten(-4)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("format", ["fp4", "fp8"])
def test_weights_lose_only_what_underflows(format, gated):
    losses = {}
    for spread in (1, 8):
        weight = uneven_weight(format, 2, 192, 352, spread=spread)
        with mock.patch.object(fp8_weights, "CHUNK_VALUES", 3 * 64 * 512):
            packed = fp8_weights.pack(weight, 2, gated=gated)
        ours = in_channel_order(as_multiplied(packed, int(format[2]), gated))
        expected = torch.zeros_like(ours).view(2, 1 + gated, -1, 512)
        expected[:, :, : 192 // (1 + gated), :352] = weight_values(weight).view(
            2, 1 + gated, -1, 352
        )
        steps, errors = expected.view(-1, 128), ours.view(-1, 128) - expected.view(-1, 128)
        assert (errors.norm(dim=1) <= 2**-14 * steps.norm(dim=1)).all()
        losses[spread] = errors.count_nonzero()
    assert losses[8] > 0, "nothing underflowed"
    assert format == "fp8" or losses[1] == 0


def test_a_run_of_zeros_pushes_no_other_out_of_range():
    weight = uneven_weight("fp4", 256, 256)
    weight.data[:, :16], weight.scales[:, 0] = 0x88, 160
    ours = in_channel_order(as_multiplied(fp8_weights.pack(weight, 1, gated=False), 4, False))
    assert torch.equal(ours[0], weight_values(weight).double())


def test_rows_are_sorted_and_keep_all_but_their_least_values():
    x = uneven_rows(5, 384)[:, 32:]
    x[1, 40] = 30_000
    ids = torch.tensor([[2, 0], [0, -1], [2, 1], [-1, -1], [0, 2]], device=DEVICE).int()
    factors = torch.rand(5, 2, device=DEVICE)
    codes, notes = (each[:7] for each in to_fp8_rows(x, 512, 4, list_picks(ids, 4), factors))
    picks = notes[:, 2].view(torch.int32).long()
    assert picks.tolist() == [1, 2, 8, 5, 0, 4, 9]
    assert torch.equal(notes[:, 1], factors.flatten()[picks])
    ours, expected = in_channel_order(as_fp8(codes)) * notes[:, :1], round_to(x, "fp8")[picks // 2]
    errors, peaks = (ours[:, :352] - expected).abs(), expected.abs().amax(1, keepdim=True)
    assert errors.any() and (errors < 2**-17 * peaks).all() and not ours[:, 352:].any()
    assert not errors[expected.abs() >= 2**-14 * peaks].any()

    # Another rank receives the row already rounded.
    first, again = (to_fp8_rows(each[:, :320], 256, 2) for each in (x, round_to(x, "fp8")))
    assert torch.equal(first.codes, again.codes)
    assert first.notes[:, 2].view(torch.int32).tolist() == [0, 2, 4, 6, 8, 1, 3, 5, 7, 9]


@pytest.fixture
def hopper():
    if not is_hopper(torch.device(DEVICE)):
        pytest.skip("needs a Hopper GPU")


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp4", "fp8"])
def test_the_error_is_far_below_the_rounding_of_the_result(format, hopper):
    weight, x = uneven_weight(format, 4608, 5120, device="cuda"), uneven_rows(300, 5120)
    expected = round_to(x, "fp8").double() @ weight_values(weight).double().T
    ours, widened = (
        kind(weight.map(torch.clone)) for kind in (fp8_matmul.Fp8Product, PackedProduct)
    )
    errors = {
        dtype: [error(product(x, dtype=dtype), expected) for product in (ours, widened)]
        for dtype in (torch.float32, torch.bfloat16)
    }
    print(f"{format}: errors of the FP8 and of the bfloat16 tensor cores: {errors}")
    assert errors[torch.float32][0] < 2**-11
    assert errors[torch.bfloat16][0] < 1.03 * errors[torch.bfloat16][1]


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [None, 10.0])
@pytest.mark.parametrize("format", ["fp4", "fp8"])
def test_every_tiling_gives_the_same_right_product(format, limit, hopper):
    """There are more experts than lanes, with from no pick to more than one band of tiles."""
    weight, x = uneven_weight(format, 37, 2 * 328, 1376, device="cuda"), uneven_rows(2500, 1376)
    ids = (torch.rand(2500, 2, device="cuda") ** 3 * 36 - 1).floor().int()
    ids[:, 0], factors = 36, torch.rand(2500, 2, device="cuda")
    ids[ids == 5] = 4
    named, lists = ids.flatten() >= 0, list_picks(ids, 37)
    expected = torch.einsum(
        "tk,enk->ten", round_to(x, "fp8").double(), weight_values(weight).double()
    )
    expected = expected.take_along_dim(ids.long().clamp(min=0)[..., None], 1).flatten(0, 1)
    if limit:
        gate, up = expected.bfloat16().double().chunk(2, 1)
        expected = silu(gate.clamp(max=limit)) * up.clamp(-limit, limit) * factors.view(-1, 1)

    product, results = fp8_matmul.Fp8Product(weight, 37, limit), []
    for tiling in fp8_matmul.TILINGS:
        with mock.patch.object(fp8_matmul, "choose_tiling", return_value=tiling) as chosen:
            results.append(product(x, lists=lists, factors=factors)[named])
        assert chosen.called and torch.equal(results[-1], results[0]), tiling
    assert error(results[0], expected[named]) < 4e-3
