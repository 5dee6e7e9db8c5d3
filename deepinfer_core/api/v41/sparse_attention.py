"""Attention to a sliding window and to a few selected entries of a compressed history.

One vector of `head_dim` values is both key and value, for all heads. A layer keeps two kinds:

- *Window entries*, one for each of the last `window` positions, in a per-sequence ring.
- *Global entries*, paged. At ratio r, entry j stands for positions rj to rj + r - 1, and a token at
  position t sees the entries j < (t + 1) // r. Each has an *index key*, by which it is selected.

Notation. `round` is to `spec.dtype`, and arithmetic between two roundings is float32.
`norm(x, gain)` is `round(gain * x / sqrt(mean(x ** 2) + spec.eps))`. `rotate(x, t)` turns the last
`rope_dim` channels as adjacent pairs: (u, v) = channels (2i, 2i + 1) of that tail become
`round(u cos - v sin)` and `round(u sin + v cos)`, where cos is `rotary[t, i]` and sin is
`rotary[t, rope_dim / 2 + i]`. `fp8`, `fp4` and `fp4_e4m3` are the formats of `LayerOps.quantize`,
and change nothing unless `spec.quantized`.

Activations may be column slices of a wider tensor: only their token axis has a stride of its own.
They may be overwritten. No method waits for the device or needs scratch that grows as tokens x
context. Results for padding tokens may be anything, except that a `Selection` stays in range.
A result of attention may have its heads and their channels on one axis.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from deepinfer_core.api.batch import Batch, StateSpec
from deepinfer_core.api.gemm import Layer

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class SparseAttentionSpec:
    num_heads: int
    head_dim: int
    rope_dim: int
    window: int
    """How many positions a token sees, its own included."""
    ratios: tuple[int, ...]
    """The ratios in use. The page size must be a multiple of each."""
    index_heads: int
    index_dim: int
    top_k: int
    """How many global entries a token selects."""
    candidate_blocks: int
    candidate_block_size: int
    eps: float
    rollback: int
    """See `BuildContext.rollback`. A sequence that decodes has at most `rollback + 1` tokens."""
    dtype: torch.dtype
    quantized: bool
    """Entries, index keys and index queries are quantised. If so, `dtype` is bfloat16."""
    may_round_output: bool = False
    """What attention returns will be quantised to FP8, so the backend may round it so at once."""
    output_groups: int = 1
    """The heads of the result go into a block-diagonal product with so many blocks."""
    output_encoder: Layer | None = None
    """That product's `Gemm.encoder`. A backend that knows it may return uint8 in place of values:
    for each token, the rows that it makes of the blocks' inputs, end to end."""


@dataclass(frozen=True)
class WindowLayer:
    """One layer's constants."""

    rotary: Tensor
    """[positions, rope_dim] float32: cosines, then sines."""
    gain: Tensor
    """[head_dim] The window entry at t is `fp8(rotate(norm(kv, gain), t))`."""
    sinks: Tensor
    """[heads] float32. A logit that joins the softmax, unscaled, and has no value."""


@dataclass(frozen=True)
class GlobalCache:
    """The paged state that one layer writes, and that it and later layers read."""

    ratio: int
    entries: Tensor
    index_keys: Tensor


@dataclass(frozen=True)
class Selection:
    """Both tensors are int32, and each row rises and is then padded with -1."""

    cache: GlobalCache
    entries: Tensor
    """[T, top_k] The numbers j, within the token's sequence, of the entries to attend to."""
    blocks: Tensor | None = None
    """[T, candidate_blocks] Block b holds the entries j with j // candidate_block_size == b."""


class SparseAttention(ABC):
    """For all the layers of one model. It owns the byte layout of the state that it describes."""

    page_size: int
    window: StateSpec
    """One layer's ring, of at least `window + rollback` entries."""
    rounds_output: bool = False
    """It makes use of `may_round_output`, which spares the next product a pass."""

    @abstractmethod
    def entries(self, ratio: int) -> StateSpec:
        """Describe one layer's global entries: `page_size // ratio` of them to a page."""

    @abstractmethod
    def index_keys(self, ratio: int) -> StateSpec: ...

    @abstractmethod
    def pending(self, ratio: int) -> StateSpec:
        """Describe the ring of `pool`: its input at `ratio + rollback` or more positions."""

    @abstractmethod
    def plan(self, batch: Batch, floors: Tensor | None = None) -> Any:
        """Work out what the other methods need to know of a batch. Many layers share the result.

        `floors` is [S] int64: a sequence's window entries before that position are not seen, and
        may hold anything. It is at most the sequence's first position in the batch. None: zeros.
        """

    @abstractmethod
    def pool(
        self, projected: Tensor, gain: Tensor, ratio: int, pending: Tensor, plan: Any
    ) -> Tensor:
        """Return [T, head_dim]: for each token that ends a group, the group's latent vector.

        `projected` is [T, 2 * head_dim] float32, values a and then scores z. The latent is
        `norm(round(sum(softmax(z) * a)), gain)`, the softmax going over the group's positions in
        each channel. Other tokens' rows may be anything. Positions before the batch are read from
        `pending`, which afterwards holds the newest ones. `ratio` is above 1.
        """

    @abstractmethod
    def store_global(
        self,
        latents: Tensor,
        keys: Tensor,
        key_gain: Tensor,
        rotary: Tensor,
        cache: GlobalCache,
        plan: Any,
    ) -> None:
        """Write an entry and an index key for each token that ends a group.

        `latents` is [T, head_dim] and `keys` [T, index_dim]. With s the group's first position, the
        entry is `fp4_e4m3(rotate(latent, s))` and the key `fp4(rotate(norm(key, key_gain), s))`.
        They go to `Batch.slots // ratio`, never by the page table: a token that is replayed over
        shared pages has a slot in page 0.
        """

    @abstractmethod
    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        rotary: Tensor,
        cache: GlobalCache,
        plan: Any,
        *,
        within: Tensor | None = None,
        pick_blocks: bool = False,
    ) -> Selection:
        """Choose each token's `top_k` best visible entries, or all if it sees no more than that.

        `queries` is [T, index_heads, index_dim] and `weights` [T, index_heads], of either sign.
        With q = `fp4(rotate(query, t))` and w = `round(weight / sqrt(index_heads * index_dim))`,
        entry j scores `round(sum over heads of round(w * relu(round(q . key_j))))`. A backend may
        leave out the two inner roundings. Ties go to the lowest j, and -0 ties with 0.

        `within` is an earlier `Selection.blocks`: only entries in those blocks are visible.
        `pick_blocks`, never given with it, asks for `Selection.blocks`: the block of the newest
        visible entry, and the best others by their best visible entry, ties going to the lowest.
        """

    @abstractmethod
    def attend(
        self,
        queries: Tensor,
        kv: Tensor,
        layer: WindowLayer,
        window: Tensor,
        plan: Any,
        selection: Selection | None = None,
    ) -> Tensor:
        """Return [T, heads, head_dim], and leave each sequence's newest entries in its ring.

        `queries` is [T, heads, head_dim], and `kv` [T, head_dim] makes the batch's window entries.
        A token at t sees those from max(floor, t - window + 1) to t, its own quantised like the
        rest, and then its selection. One softmax covers their logits, `rotate(query, t) . entry /
        sqrt(head_dim)`, and the sink. The result is `rotate(round(weighted sum), -t)`. The
        exponentials may be rounded before they multiply the entries.

        A prompt chunk can be longer than the ring, and needs the entries before it: it must not be
        written to the ring before those have been read. Tokens that decode may be.
        """

    @abstractmethod
    def store_window(self, kv: Tensor, layer: WindowLayer, window: Tensor, plan: Any) -> None:
        """Write the ring as `attend` does, without attending."""

    @abstractmethod
    def attend_block(
        self,
        queries: Tensor,
        kv: Tensor,
        layer: WindowLayer,
        window: Tensor,
        rows: Tensor,
        starts: Tensor,
    ) -> Tensor:
        """Return [S * B, heads, head_dim] for S blocks of B drafts each, writing nothing.

        `rows` and `starts` are [S] int64, and block s takes the positions from `starts[s]` on. All
        its tokens see the same entries: those of the ring for the `window` positions before the
        block (none below 0), then all B that the block's own `kv` makes. The rest is as `attend`.
        """
