"""The memory that a step takes, and the waits that it must not have."""

import inspect
import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from deepinfer_core.api import SparseAttentionSpec
from deepinfer_core.reference.v41.sparse_attention import ReferenceSparseAttention
from tests.deepseek_v41.support import CASES, OneSequence, by_hand


class Watch(TorchDispatchMode):
    def __init__(self, look):
        super().__init__()
        self.look = look

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.look(func, args, result)
        return result


def test_the_released_models_cache_takes_890_bytes_a_token():
    spec = SparseAttentionSpec(
        64, 512, 64, 128, (1, 2), 32, 128, 512, 2048, 8, 1e-20, 0, torch.bfloat16, True
    )
    attention = ReferenceSparseAttention(spec)

    def size(state):
        return math.prod(state.shape) * state.dtype.itemsize

    page = sum(size(attention.entries(r)) + size(attention.index_keys(r)) for r in (2, 2, 2, 1))
    assert (page / attention.page_size, size(attention.window)) == (890, 128 * 528)


def test_no_tensor_grows_as_chunk_times_context():
    chunk, context, sizes = 256, 7936, []

    def look(func, args, result):
        if isinstance(result, torch.Tensor) and not func.is_view and not func._schema.is_mutable:
            sizes.append(result.numel())

    with by_hand(dtype="float32") as model:
        sequence = OneSequence(model, max_length=chunk + context)
        sequence.length = context
        for tensor in sequence.state.values():
            tensor.normal_()
        with Watch(look):
            logits = sequence.logits(CASES["len300"]["prompt_ids"][:chunk])
    assert logits.isfinite().all()
    # The largest is one sequence's index keys, 64 values each.
    assert context * 64 <= max(sizes) < chunk * context / 2


def test_only_a_backend_ever_reads_the_device():
    """Reference backends do, so that the watch is seen to work."""
    readers = set()

    def look(func, args, result):
        name = func.overloadpacket.__name__
        masks = name.startswith("index") and isinstance(args[1], list)
        masks = masks and any(i is not None and i.dtype == torch.bool for i in args[1])
        if masks or name in ("item", "_local_scalar_dense", "is_nonzero", "nonzero"):
            frame = inspect.currentframe()
            while not frame.f_globals["__name__"].startswith("deepinfer_"):
                frame = frame.f_back
            readers.add(frame.f_globals["__name__"].split(".")[1])

    with by_hand(dtype="float32") as model:
        stages = model.draft_stages()
        sequence = OneSequence(model, stages.state)
        batch = sequence.batch(CASES["len33"]["prompt_ids"], horizon=33)
        block = torch.tensor([[7], [1], [33]])
        with Watch(look):
            hidden = model.forward(batch, taps=stages.taps)
            stages.observe(hidden.taps, hidden.tapped)
            stages.draft(*block, batch.state, count=2, choose=lambda _, logits: logits.argmax(1))
    assert readers == {"reference"}
