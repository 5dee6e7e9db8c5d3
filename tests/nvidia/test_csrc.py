"""The CUDA kernels are right against float64, with the same bits however the work is shared out."""

import random

import pytest
import torch

from deepinfer_core.api import Batch, DenseAttentionSpec

pytest.importorskip("triton")

from deepinfer_nvidia.csrc import attention
from deepinfer_nvidia.csrc.matmul import hopper_linear
from deepinfer_nvidia.csrc.tiling import Output, candidates
from deepinfer_nvidia.kernels.launch import is_hopper

pytestmark = pytest.mark.gpu
PAGE = attention.PAGE


@pytest.fixture(autouse=True)
def _on_hopper():
    if not is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)


def noise(*shape):
    return torch.randn(shape, device="cuda").bfloat16()


def worst_error(actual, expected):
    return ((actual.double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


@pytest.mark.parametrize("output", [Output(2, False), Output(2, True), Output(4, False)], ids=str)
def test_every_tiling_gives_the_same_right_product(output):
    x, weight, bias = noise(700, 1400)[:, :1352], noise(2960, 1352) / 37, noise(2960)
    dtype = torch.float32 if output.itemsize == 4 else None
    options = {"bias": bias, "gated": output.gated, "out_dtype": dtype}
    expected = x.double() @ weight.double().T + bias.double()
    if output.gated:
        expected = torch.nn.functional.silu(expected[:, 0::2]) * expected[:, 1::2]
    whole = hopper_linear(x, weight, **options)
    assert worst_error(whole, expected) < (1e-5 if dtype else 3e-3)

    tried = set()
    for rows in (1, 9, 50, 64, 129, 700):
        tilings = list(candidates(rows, output))
        for tiling in random.Random(rows).sample(tilings, 4):
            part = hopper_linear(x[-rows:], weight, tiling=tiling, **options)
            assert torch.equal(part, whole[-rows:]), (rows, tiling)
            tried.add(tiling)
    assert {each.cluster for each in tried} == {1, 2} and len({each.groups for each in tried}) > 2


def test_a_gated_product_may_end_in_gelu():
    x, weight = noise(200, 512), noise(800, 512) / 9
    gate, up = (x.double() @ weight.double().T).unflatten(1, (-1, 2)).unbind(2)
    expected = torch.nn.functional.gelu(gate, approximate="tanh") * up
    whole = hopper_linear(x, weight, gated=True, gelu=True)
    assert worst_error(whole, expected) < 3e-3
    assert torch.equal(hopper_linear(x[:1], weight, gated=True, gelu=True), whole[:1])


class Contexts:
    """Sequences in a cache. Each (length, shared) has that many pages of the one before it."""

    def __init__(self, spec, sequences, fp8):
        self.spec, self.lengths = spec, [length for length, _ in sequences]
        counts = [-(-length // PAGE) for length in self.lengths]
        free = (1 + torch.randperm(sum(counts))).tolist()
        self.table = torch.zeros(1 + len(sequences), max(counts), dtype=torch.int32)
        self.cache = noise(1 + sum(counts), 3, spec.num_kv_heads, PAGE, spec.head_dim)[:, 1:]
        # The first head has scores that leap, some by more than float32 has room for.
        leaps = torch.rand(len(self.cache), PAGE, 1, device="cuda") < 0.005
        self.cache[:, 0, 0] *= 1 + 31 * leaps
        self.sinks = 4 * noise(spec.num_heads).float() if spec.sinks else None
        self.cache[0] = torch.nan
        for row, ((length, shared), count) in enumerate(zip(sequences, counts, strict=True), 1):
            self.table[row, :count] = torch.tensor([free.pop() for _ in range(count)])
            self.table[row, :shared] = self.table[row - 1, :shared]
            self.cache[self.table[row, count - 1], :, :, (length - 1) % PAGE + 1 :] = torch.nan
        self.table, self.stored = self.table.cuda(), self.cache
        if fp8:
            codes = self.cache.to(torch.float8_e4m3fn)
            self.cache, self.stored = codes.bfloat16(), codes.view(torch.uint8)
        self.queries = [noise(min(n, 300), spec.num_heads, spec.head_dim) for n in self.lengths]

    def batch(self, runs, *, prompts=False):
        """Each (sequence, count) runs its last tokens. One padding sequence and token follow."""

        def on_device(values):
            return torch.tensor(values, device="cuda")

        counts = [count for _, count in runs]
        unused = torch.zeros(sum(counts) + 1, dtype=torch.int64, device="cuda")
        spans = [range(self.lengths[index] - count, self.lengths[index]) for index, count in runs]
        table = self.table.clone()
        for (sequence, _), span in zip(runs, spans if self.spec.window else (), strict=False):
            table[1 + sequence, : max(span.start + 1 - self.spec.window, 0) // PAGE] = 0
        return Batch(
            token_ids=unused,
            positions=on_device([position for span in spans for position in span] + [0]),
            token_rows=unused,
            slots=unused,
            rows=on_device([1 + sequence for sequence, _ in runs] + [0]),
            query_starts=on_device([0, *counts, 0]).cumsum(0),
            seq_lens=on_device([self.lengths[sequence] for sequence, _ in runs] + [0]),
            page_table=table,
            history=self.table,
            state={},
            num_decodes=len(runs) + 1,
            num_decode_tokens=len(unused),
            chunks=(),
            max_seq_len=max(self.lengths),
            unlisted_prompts=prompts,
        )

    def attend(self, runs, **options):
        """Return each run's outputs, and the items of each launch, as lists of their fields."""
        pieces = [self.queries[sequence][-count:] for sequence, count in runs]
        queries = torch.cat([*pieces, pieces[0][:1] * torch.nan])
        work = attention.plan(
            self.batch(runs, **options), self.spec, fp8=self.stored.dtype == torch.uint8
        )
        first, again = (
            attention.attend(queries, self.stored, work, self.sinks)[:-1] for _ in range(2)
        )
        assert torch.equal(first, again), "a plan must serve every layer"
        items = [queue.items[: queue.head[0]].tolist() for queue in work.queues]
        return first.split([count for _, count in runs]), items

    def expected(self, sequence, count):
        length, group = self.lengths[sequence], self.spec.num_heads // self.spec.num_kv_heads
        pages = self.cache[self.table[1 + sequence].long()].double()
        keys, values = pages.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :length]
        queries = self.queries[sequence][-count:].double().transpose(0, 1)
        scores = queries @ keys.repeat_interleave(group, 0).mT * self.spec.scale
        if cap := self.spec.softcap:
            scores = cap * (scores / cap).tanh()
        seen = torch.ones_like(scores, dtype=torch.bool).tril(length - count)
        seen = seen.triu(length - count + 1 - (self.spec.window or length))
        scores = scores.masked_fill(~seen, -torch.inf)
        weights = scores.softmax(-1)
        if self.spec.sinks:
            weights *= (scores.logsumexp(-1, keepdim=True) - self.sinks[:, None, None]).sigmoid()
        return (weights @ values.repeat_interleave(group, 0)).transpose(0, 1)


MEMBERS, SHARED_PAGES, PARTS = 1, 4, 5


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        ((32, 8, 128), {}),
        ((28, 4, 128), {}),
        ((9, 3, 64), {}),
        ((2, 2, 64), {}),
        ((16, 2, 256), {}),
        ((16, 8, 256), {"window": 1024}),
        ((6, 2, 256), {"window": 1500, "softcap": 5, "sinks": True}),
        ((16, 2, 64), {"sinks": True}),
        ((16, 2, 64), {"window": 128, "sinks": True}),
        ((8, 2, 128), {"window": 4096, "softcap": 30}),
        ((6, 2, 128), {"window": 21}),
        ((8, 2, 128), {"fp8": True}),
        ((16, 2, 64), {"fp8": True, "window": 128}),
        ((4, 2, 256), {"fp8": True, "window": 1024}),
    ],
    ids=str,
)
def test_every_way_to_attend_gives_the_same_right_result(heads, options):
    options = dict(options)
    fp8 = options.pop("fp8", False)
    spec, rng = DenseAttentionSpec(*heads, 2 * heads[2] ** -0.5, **options), random.Random(0)
    sequences = [(9000, 0), (1, 0), (64, 0), (65, 0), (257, 0)]
    for size, shared in [(40, 37), (8, 6), (3, 1), (5, 4), (2, 70)] + [(1, 5)] * 100:
        lengths = [shared * PAGE + rng.randint(4, 700) for _ in range(size)]
        sequences += zip(lengths, [0] + [shared] * (size - 1), strict=True)
    contexts, everyone = Contexts(spec, sequences, fp8), range(len(sequences))

    runs = [(index, len(contexts.queries[index])) for index in everyone]
    prompts, (_, wide) = contexts.attend(runs, prompts=True)
    assert wide
    for run in runs[:60:3]:
        assert worst_error(prompts[run[0]], contexts.expected(*run)) < 6e-3, run

    def check(runs, **options):
        outputs, items = contexts.attend(runs, **options)
        for (sequence, count), output in zip(runs, outputs, strict=True):
            assert torch.equal(output, prompts[sequence][-count:]), (sequence, count)
        return [item for launch in items for item in launch]

    items = check([(index, 1) for index in everyone])
    few, alone = check([(i, 1) for i in range(5, 9)]), check([(0, 1)])
    chunk = check([(0, 100)], prompts=True)
    assert len(alone) <= attention.Segments.of(spec).count(9000)
    if (spec.window or 9000) >= 1024:
        assert {item[SHARED_PAGES] for item in items if item[MEMBERS] > 1} >= {37, 6, 4, 70}
        assert any(item[PARTS] == 1 and item[MEMBERS] > 1 for item in items)
        assert any(item[PARTS] > 1 and item[MEMBERS] > 1 for item in few) and len(alone) > 1
    if not spec.window:
        assert len(alone) == attention.Segments.of(spec).count(9000)
        assert all(item[PARTS] > 1 for item in chunk)
    for most, prompting in [(4, False), (40, False), (40, True)]:
        counts = [min(rng.randint(1, most), length) for length in contexts.lengths]
        check(list(enumerate(counts)), prompts=prompting)
