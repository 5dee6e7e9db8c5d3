"""The kernel that places a step's tokens agrees with the plain platform."""

from unittest import mock

import pytest
import torch

from deepinfer_core.reference.platform import CpuPlatform

pytest.importorskip("triton")

from deepinfer_nvidia.cuda import CudaPlatform
from deepinfer_nvidia.kernels import tokens
from deepinfer_nvidia.kernels.tokens import place_tokens


@pytest.mark.parametrize(("sequences", "padding"), [(0, 0), (1, 0), (5, 40), (300, 3)])
def test_tokens_have_the_places_of_the_plain_platform(sequences, padding):
    torch.manual_seed(sequences)
    rows, counts = 1 + torch.randperm(sequences + 1), torch.randint(4, (sequences + 1,))
    rows[-1] = counts[-1] = 0
    firsts = torch.randint(60, rows.shape)
    tables, history = (torch.randint(999, (3, sequences + 2, n)).int() for n in (4, 64))
    given = rows, counts, firsts, int(counts.sum()) + padding, tables, 16, history[0]
    expected = CpuPlatform.place_tokens(None, *given)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    actual = place_tokens(*(each.to(device) if torch.is_tensor(each) else each for each in given))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(("capability", "launches"), [((7, 5), 0), ((8, 0), 1)])
def test_a_chip_that_takes_the_reference_backends_runs_no_kernel(capability, launches):
    rows, tables = torch.tensor([1, 0]), torch.ones(1, 2, 1, dtype=torch.int32)
    with mock.patch("torch.cuda") as cuda, mock.patch.object(tokens, "place_tokens") as kernel:
        cuda.current_device.return_value, cuda.get_device_capability.return_value = 0, capability
        platform = CudaPlatform()
        platform.place_tokens(rows, rows, 0 * rows, 1, tables, 16, tables[0])
        platform.close()
    assert kernel.call_count == launches
