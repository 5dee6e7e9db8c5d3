"""What a model is given for one step, and the state that it asks the engine to keep."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class StateSpec:
    """A tensor that the engine allocates, as zeros, with one more axis in front of `shape`.

    Paged state has one item for each page. It grows with a sequence and is shared by prefix.

    Per-sequence state has one item for each row. It is never cleared, and drafts are never undone
    in it: keep it as a ring addressed by position, with `BuildContext.rollback` spare entries, and
    let positions say which entries are live. A prefix hit brings a copy of it, the *snapshot*,
    taken at most `rollback` positions after the hit's end.

    Recurrent state is per-sequence state that sums up all of a sequence, and so cannot be a ring.
    Keep the sum `rollback` positions or more behind, and the inputs since then in a ring.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    paged: bool = True
    max_values: int | None = None
    """The most values that a kernel can address in a paged tensor. It limits the KV cache."""
    window: int | None = None
    """Only a sequence's last so many positions are read, so the engine may free earlier pages.
    They are then those of `Batch.for_cache`, and the pages of all paged state may lie apart."""
    recurrent: bool = False
    """It stands in place of a KV cache, so it gets a larger share of memory and few snapshots."""

    @property
    def item_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class PromptChunk:
    """A run of a prompt's tokens in a batch, in numbers that the host knows."""

    start: int
    """The position of its first token."""
    length: int
    horizon: int
    """The next length at which the sequence's logits or per-sequence state will be used: a
    snapshot, or the prompt's end. Work that cannot reach that point may be skipped. 0 if every
    position's output is used."""
    prompt_length: int
    floor: int = 0
    """The sequence's per-sequence state holds nothing before this position."""


@dataclass(frozen=True)
class Batch:
    """T tokens of S sequences, flat and ragged. Tensors are int64 and on the device.

    Sequences that decode come first, each with its newest token and then its drafts. Only the
    device knows their positions and how many drafts each has. Prompt chunks follow.

    A captured step is padded with empty sequences, and with tokens after `query_starts[-1]`. They
    have row 0, position 0 and page 0, which no request owns. A padding token's activations may be
    anything, NaN too, and so may cache entries past a sequence's end: neither may reach a real
    token or serve as an address.
    """

    token_ids: Tensor
    """[T]"""
    positions: Tensor
    """[T]"""
    token_rows: Tensor
    """[T] The row of each token's sequence."""
    slots: Tensor
    """[T] Where each token's paged state goes: page * page_size + position % page_size."""

    rows: Tensor
    """[S] Each sequence's index into `page_table`, `history` and per-sequence state."""
    query_starts: Tensor
    """[S + 1] Where each sequence's tokens begin in the batch."""
    seq_lens: Tensor
    """[S] Each sequence's length, this step's tokens included."""

    page_table: Tensor
    """[rows, pages] int32. Entries past a sequence's end are stale, but are valid pages."""
    history: Tensor
    """[rows, positions] int32. Every token so far, this step's too. Media positions hold `~id`."""
    state: Mapping[str, Tensor]

    num_decodes: int
    """The number of leading sequences that decode, padding included."""
    num_decode_tokens: int
    chunks: tuple[PromptChunk, ...]
    """One for each of the other sequences."""
    max_seq_len: int
    """An upper bound of `seq_lens`."""

    unlisted_prompts: bool = False
    """Prompts count as decoding, and `chunks` is empty. Only with `Model.captures_prompts`."""
    outputs: Tensor | None = None
    """The tokens whose final hidden states are wanted, in their order. None: all."""
    media_tokens: Tensor | None = None
    """The tokens whose embeddings are replaced by `media_vectors`."""
    media_vectors: Tensor | None = None
    reports_routing: bool = False
    """`Hidden.routed_experts` is wanted. Only with `Model.reports_routing`."""
    window_pages: Mapping[Tensor, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """The `page_table` and `slots` of each tensor of `state` that is freed behind a window."""

    def for_cache(self, cache: Tensor) -> Batch:
        """Return the batch with the pages of one tensor of `state`."""
        if own := self.window_pages.get(cache):
            return replace(self, page_table=own[0], slots=own[1])
        return self
