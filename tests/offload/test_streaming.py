"""What crosses the link, and when."""

from unittest.mock import Mock

import pytest
import torch

from deepinfer_core import SamplingParams
from deepinfer_core.api import Memory, StartupError
from deepinfer_offload.streaming import HostOffload
from tests.offload import layers
from tests.offload.linked import Linked, StrictLink
from tests.offload.support import EXPERT_GB, answers, start
from tests.parallel.support import params, tokens

# Two slots, and two experts of each layer.
BUDGET = (2 * 6 + 5 * 2.5) * EXPERT_GB


def test_a_large_step_fetches_each_layer_once_while_the_one_before_runs(moe):
    with start(moe, "linked", resident_experts_gb=BUDGET) as llm:
        link, before = llm.engine.platform.host_link, llm.stats()["streamed_experts"]
        link.landed.clear()
        link.gathered_rows = 0
        llm.generate(tokens(60), SamplingParams(max_tokens=1, prompt_logprobs=0))
        assert [copy.hidden_behind for copy in link.landed] == [0, 1, 1, 1, 1]
        assert llm.stats()["streamed_experts"] - before == 5 * 4 and not link.gathered_rows


def test_a_small_step_fetches_only_what_it_picked(moe):
    with start(moe, "linked", resident_experts_gb=BUDGET) as llm:
        link, before = llm.engine.platform.host_link, llm.stats()["streamed_experts"]
        link.landed.clear()
        link.gathered_rows = 0
        [result] = llm.generate([7], params(6, return_routed_experts=True))
        picked = (torch.as_tensor(result.outputs[0].routed_experts) >= 2).sum()
        assert llm.stats()["streamed_experts"] - before == picked
        assert link.gathered_rows == 2 * picked and not link.landed


def test_with_room_for_one_slot_the_layers_take_turns(moe, monkeypatch):
    with start(moe, "linked") as llm:
        expected = answers(llm)
    monkeypatch.setattr(Linked, "total", 1_600_000)
    wrap = HostOffload.wrap

    def then_more_room(offload, dispatch):
        assert offload.residency.slots == round(6 * EXPERT_GB * 1e9)
        monkeypatch.setattr(Linked, "total", 1 << 28)
        return wrap(offload, dispatch)

    monkeypatch.setattr(HostOffload, "wrap", then_more_room)
    with start(moe, "linked") as llm:
        assert answers(llm) == expected and llm.stats()["streamed_experts"]
        assert not any(copy.hidden_behind for copy in llm.engine.platform.host_link.landed)


@pytest.mark.parametrize(
    ("broken", "error"),
    [
        ({"wait": lambda *_: None}, "has not been waited for"),
        ({"mark": lambda _: 0}, "may still be in use"),
    ],
    ids=["no wait", "too early"],
)
def test_the_double_finds_a_race(moe, monkeypatch, broken, error):
    for name, method in broken.items():
        monkeypatch.setattr(StrictLink, name, method)
    with pytest.raises(AssertionError, match=error):
        answers(start(moe, "linked", resident_experts_gb=0))


def test_the_gather_kernel_copies_the_marked_rows_alone(monkeypatch):
    gather = pytest.importorskip("deepinfer_nvidia.kernels.gather")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(gather, "BLOCK", 256)
    monkeypatch.setattr(gather, "PROGRAMS_PER_ROW", 2)
    source = torch.randint(1, 256, (4, 1203), dtype=torch.uint8, device=device)
    wanted = torch.tensor([1, 0, 1, 0, 1], dtype=torch.int32, device=device)[1:]
    out = torch.zeros_like(source)
    gather.gather_rows(out, source, wanted)
    assert torch.equal(out, source * wanted[:, None])


def test_the_copy_kernel_ends_where_its_source_does():
    gather = pytest.importorskip("deepinfer_nvidia.kernels.gather")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    source, out = torch.arange(1, 601, device=device), torch.zeros(700, device=device).long()
    gather.copy_bytes(out[:600], source)
    assert torch.equal(out[:600], source) and not out[600:].any()


@pytest.mark.parametrize("format", ["fp4", "bfloat16"])
def test_layers_by_themselves(format):
    layers.compare(format, "linked", width=32, inner=96, sizes=(1, 64))


@pytest.mark.gpu
@pytest.mark.parametrize("format", layers.FORMATS)
def test_layers_by_themselves_on_a_gpu(format):
    layers.compare(format, width=2048, inner=768)


@pytest.mark.gpu
def test_an_upload_does_not_wait_for_a_copy():
    from deepinfer_nvidia.cuda import CudaPlatform

    platform, values = CudaPlatform(), torch.arange(100_003)
    link = platform.host_link
    source = link.allocate(1 << 28)
    pairs = [(torch.empty_like(source, device=platform.device), source)]
    for _ in range(2):  # The first time, it compiles.
        arrival = link.copy(100 * pairs, after=link.mark())
        uploaded = platform.upload(values)
        link.mark().synchronize()
        overtook = not arrival.query()
        link.wait(arrival)
    assert overtook and torch.equal(uploaded.cpu(), values) and not link.busy


def test_locked_memory_stays_locked_for_as_long_as_any_view_of_it(monkeypatch):
    host_memory = pytest.importorskip("deepinfer_nvidia.v41.host_memory")
    driver = Mock(**{"cuMemHostRegister_v2.return_value": 0})
    monkeypatch.setattr(host_memory, "_driver", lambda: driver)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    with torch.inference_mode():
        view = host_memory.allocate_locked(10_000).view(10, -1)[3:].fill_(1)
    address, size, _ = driver.cuMemHostRegister_v2.call_args.args
    assert (address.value, size.value) == (view.data_ptr() - 3000, 10_000)
    assert not view.untyped_storage().resizable() and not driver.cuMemHostUnregister.called
    del view
    driver.cuMemHostUnregister.assert_called_once_with(address)

    driver.cuMemHostRegister_v2.return_value = 2
    with pytest.raises(StartupError, match="would not lock"):
        host_memory.allocate_locked(10_000)


def test_engram_tables_leave_the_room_that_experts_were_promised(monkeypatch):
    host_memory = pytest.importorskip("deepinfer_nvidia.v41.host_memory")
    monkeypatch.setattr(host_memory, "host_memory", lambda: Memory(1000, 1000))
    monkeypatch.setattr(host_memory, "_register", lambda *_: True)
    link, table = StrictLink(), torch.zeros(500, dtype=torch.uint8)
    assert host_memory.HostMemory(link).lock(table)
    link.promised = 500
    assert not host_memory.HostMemory(link).lock(table)
