"""What every suite needs: the backends under test, their twins, inputs, and comparisons."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor

from deepinfer_core.api import Backends, Batch, PromptChunk, Settings, StateSpec, Target
from deepinfer_core.engine.capacity import Capacity
from deepinfer_core.engine.device.kv_cache import KVCache
from deepinfer_core.engine.device.states import SequenceStates
from deepinfer_core.engine.startup.resolver import Resolver, build_backends
from deepinfer_core.reference import ReferenceGemm

if TYPE_CHECKING:
    import pytest

Test = TypeVar("Test", bound=Callable[..., None])

# Of a row's error against its norm. bfloat16 rounds to 2 ** -9, and results round a few times.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 1e-2}


class Kit:
    def __init__(
        self, settings: Mapping[str, Any], features: frozenset[str], engine: Target | None = None
    ) -> None:
        """`engine` lends its device and its ranks."""
        resolver = Resolver(Settings(**settings))
        if engine:
            resolver.platform, resolver.ranks = engine.platform, engine.ranks
        self.target = resolver.target(features)
        self.dtype, self.device = self.target.dtype, resolver.platform.device
        self.invariant = self.target.invariant
        self.backends = build_backends(resolver.backend_choices(self.target))

        twins = {kind.name: "reference" for kind in fields(Backends)}
        plain = Resolver(Settings(**{**settings, "backends": twins, "batch_invariant": False}))
        plain.platform = resolver.platform
        target = plain.target(features)
        # A kernel that fuses the experts may leave out a rounding, and then so must its twin.
        rounds = self.backends.dispatch.rounds_activation
        gemm = ReferenceGemm(target, rounds_activation=rounds, twin_of=self.backends.gemm)
        self.reference = replace(build_backends(plain.backend_choices(target)), gemm=gemm)
        self.generator = torch.Generator(self.device).manual_seed(0)
        self.errors: list[float] = []
        """From each `assert_close`, the largest error of a row against its norm."""

    def random(self, *shape: int, scale: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self.generator, device=self.device)
        return (values * scale).to(dtype or self.dtype)

    def random_bytes(self, low: int, high: int, *shape: int) -> Tensor:
        empty = torch.empty(shape, dtype=torch.uint8, device=self.device)
        return empty.random_(low, high, generator=self.generator)

    def assert_close(self, actual: Tensor, expected: Tensor) -> None:
        """Compare each vector along the last axis, so that one wrong row cannot hide."""
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        error = (actual.float() - expected.float()).norm(dim=-1)
        allowed = TOLERANCE[self.dtype] * expected.float().norm(dim=-1)
        if error.numel():
            relative = (error / expected.float().norm(dim=-1)).masked_fill(error == 0, 0)
            self.errors.append(float(relative.nan_to_num(torch.inf, torch.inf).max()))
        assert (error <= allowed).all(), f"{(error / allowed).max():.3g} times the error allowed"

    def assert_rowwise(
        self, run: Callable[..., Tensor], inputs: Sequence[Tensor], sizes: Sequence[int]
    ) -> None:
        """In invariant mode, check that the last rows get the same bits in batches of each size."""
        if self.invariant:
            whole = run(*(tensor.clone() for tensor in inputs))
            for size in sizes:
                part = run(*(tensor[-size:].clone() for tensor in inputs))
                assert torch.equal(part, whole[-size:]), f"other bits in a batch of {size}"


class Cache:
    """The engine's state for a few sequences, in rows 1 and up, on pages in no order."""

    def __init__(
        self, kit: Kit, specs: Mapping[str, StateSpec], page_size: int, *, rows: int, length: int
    ) -> None:
        pages = -(-(length + 1) // page_size)
        capacity = Capacity(rows, rows, length + 1, page_size, num_pages=rows * pages)
        platform = kit.target.platform
        self.rows = SequenceStates(platform, capacity, KVCache(platform, capacity, specs).tensors)
        order = torch.randperm(rows * pages, generator=torch.Generator().manual_seed(0))
        self.rows.page_table[1:] = 1 + order.view(rows, pages)
        for tensor in self.rows.state.values():
            # What was never written must never be used. All ones is NaN in every float format.
            tensor.view(torch.uint8).fill_(0xFF)

    def batch(
        self, runs: Sequence[tuple[int, int]], *, decodes: int = 0, padding: int = 0
    ) -> Batch:
        """Return the batch of the next tokens of each (row, count), and move those rows on."""
        rows, counts = zip(*runs, *[(0, 0)] * (padding + 1), strict=True)
        starts = self.rows.lengths[list(rows)].tolist()
        ends = [start + count for start, count in zip(starts, counts, strict=True)]
        batch = self.rows.batch(
            self.rows.upload(rows),
            self.rows.upload(counts),
            sum(counts) + padding,
            num_decodes=decodes + padding,
            num_decode_tokens=sum(counts[:decodes]) + padding,
            chunks=tuple(
                PromptChunk(starts[index], counts[index], horizon=0, prompt_length=ends[index])
                for index in range(decodes, len(runs))
            ),
            max_seq_len=max(ends),
        )
        self.rows.advance(batch)
        return batch


def shapes(small: Sequence[Any], real: Sequence[Any]) -> Callable[[Test], Test]:
    """Run a test with each `shape`: the real ones only in a suite that has `real_sizes`."""

    def mark(test: Test) -> Test:
        vars(test)["shapes"] = small, real
        return test

    return mark


class Suite:
    """Each test runs in every type, with and without `batch_invariant`."""

    settings: ClassVar[Mapping[str, Any]] = {}
    dtypes: ClassVar[Sequence[str]] = ("float32", "bfloat16")
    invariance: ClassVar[Sequence[bool]] = (False, True)
    real_sizes: ClassVar[bool] = False
    """Also try the shapes of real models, which takes an accelerator."""
    rewrites: ClassVar[bool] = False
    """Require that new weights be written in place, which a backend need not be able to do."""
    features: ClassVar[frozenset[str]] = frozenset({"dense_attention", "experts"})
    special_features: ClassVar[frozenset[str]] = frozenset()
    """If it has any, it concerns only a model with one of these."""
    kinds: ClassVar[Sequence[str]] = ()
    """The backends that it holds against the reference."""

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "kit" in metafunc.fixturenames:
            modes = [(dtype, invariant) for dtype in self.dtypes for invariant in self.invariance]
            ids = [dtype + "-invariant" * invariant for dtype, invariant in modes]
            metafunc.parametrize("kit", modes, ids=ids, indirect=True)
        if shapes := getattr(metafunc.function, "shapes", None):
            small, real = shapes
            metafunc.parametrize("shape", [*small, *(real if self.real_sizes else ())], ids=str)

    def kit(self, request: pytest.FixtureRequest) -> Iterator[Kit]:
        dtype, invariant = request.param
        kit = Kit({**self.settings, "dtype": dtype, "batch_invariant": invariant}, self.features)
        with kit.target.platform.activate(), torch.inference_mode():
            yield kit

    if _pytest := sys.modules.get("pytest"):
        kit = _pytest.fixture(kit)
    del _pytest
