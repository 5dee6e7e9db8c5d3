"""DeepGEMM's indexer scores, and the entries that they select."""

from __future__ import annotations

from importlib import import_module

import torch
from torch import Tensor

from deepinfer_core.api import Batch, GlobalCache, Selection, SparseAttentionSpec
from deepinfer_vendor.formats import RUN, Pair, aligned, cast, cast_to_bytes
from deepinfer_vendor.probe import Chip
from deepinfer_vendor.top_k import TopK, best, hide_rest

KEY_WIDTH = 128
CODE_BYTES, SCALE_BYTES = KEY_WIDTH // 2, KEY_WIDTH // RUN
MAX_SCORES = 1 << 26
"""At a time, however long the context."""
MAX_TOKENS = 8192
"""At a time. The library plans their work in shared memory."""


def store_keys(keys: Tensor, pages: Tensor, slots: Tensor) -> None:
    """A page holds the codes of all its keys, and then their scales."""
    size = pages.shape[1]
    planes = pages.flatten(1).tensor_split([size * CODE_BYTES], dim=1)
    for plane, part in zip(planes, cast_to_bytes(keys, "fp4"), strict=True):
        plane.unflatten(1, (size, -1))[slots // size, slots % size] = part


class Indexer:
    """Prompts and decodes take the same kernel, one query to a row, and so get the same bits."""

    def __init__(self, spec: SparseAttentionSpec, chip: Chip, top_k: TopK, invariant: bool) -> None:
        self._spec, self._chip, self._top_k = spec, chip, top_k
        self._library = import_module("deep_gemm")
        # The kernel that scores only the candidates sums in an order of its own.
        self._may_skip = (
            not invariant
            and spec.index_heads <= 32
            and spec.candidate_block_size in (8, 16)
            and spec.candidate_blocks % 16 == 0
            and spec.candidate_blocks <= 4096
        )

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        cache: GlobalCache,
        batch: Batch,
        within: Tensor | None,
        pick_blocks: bool,
    ) -> Selection:
        """`queries` have been rotated."""
        spec, per_page = self._spec, cache.index_keys.shape[1]
        codes, scales = (
            part.view(len(queries), 1, spec.index_heads, -1)
            for part in cast(queries.reshape(-1, KEY_WIDTH), "fp4")
        )
        scales = scales.squeeze(-1)  # NVIDIA's one int32 for a head has no axis of its own.
        weights = aligned((weights.float() * (spec.index_heads * KEY_WIDTH) ** -0.5).bfloat16())
        width = (batch.max_seq_len // cache.ratio // per_page + 1) * per_page
        # That kernel has a workspace for each stream, which it cannot make during a capture.
        skips = self._may_skip and bool(batch.chunks)

        entries, blocks, step = [], [], max(1, min(MAX_TOKENS, MAX_SCORES // width))
        for tile in (slice(start, start + step) for start in range(0, len(queries), step)):
            rows, counts = batch.token_rows[tile], (batch.positions[tile] + 1) // cache.ratio
            operands = (codes[tile], scales[tile]), cache.index_keys[:, :, None], weights[tile]
            # The library is promised one key at least. Its score is not looked at.
            places = (
                counts.clamp(min=1).int(),
                batch.page_table[rows, : width // per_page],
                rows.int(),
            )
            if within is None:
                scores = self._all_scores(operands, *places, width)
                entries.append(best(self._top_k, scores, counts, spec.top_k))
                if pick_blocks:
                    blocks.append(self._best_blocks(scores, counts))
                continue
            numbers = self._members(within[tile])
            if skips:
                scores = self._block_scores(operands, *places, within[tile])
            else:
                scores = self._all_scores(operands, *places, width).gather(1, numbers.clamp(min=0))
            # Blocks rise, so the visible entries come first.
            visible = ((numbers >= 0) & (numbers < counts[:, None])).sum(dim=1)
            chosen = best(self._top_k, scores, visible, spec.top_k).long()
            entries.append(numbers.gather(1, chosen.clamp(min=0)).masked_fill(chosen < 0, -1).int())
        return Selection(cache, torch.cat(entries), torch.cat(blocks) if pick_blocks else None)

    def _all_scores(
        self,
        operands: tuple[Pair, Tensor, Tensor],
        lengths: Tensor,
        pages: Tensor,
        sequences: Tensor,
        width: int,
    ) -> Tensor:
        library, lengths = self._library, lengths[:, None]
        if self._chip == Chip.ASCEND:
            sizes = [self._spec.index_heads]
        else:
            sizes = [operands[1].shape[1], library.get_num_sms()]
        schedule = library.get_paged_mqa_logits_metadata(lengths, *sizes, sequences)
        scores: Tensor = library.fp8_fp4_paged_mqa_logits(
            *operands, lengths, pages, schedule, width, sequences
        )
        return scores

    def _block_scores(
        self,
        operands: tuple[Pair, Tensor, Tensor],
        lengths: Tensor,
        pages: Tensor,
        sequences: Tensor,
        blocks: Tensor,
    ) -> Tensor:
        size, per_page = self._spec.candidate_block_size, operands[1].shape[1]
        schedule = self._library.get_paged_sparse_mqa_logits_metadata(
            lengths, pages, sequences, per_page, blocks.clamp(min=0), torch.int8, size
        )
        scores: Tensor = self._library.fp8_fp4_paged_sparse_mqa_logits(
            *operands, schedule, blocks.shape[1], size
        )
        return scores

    def _members(self, blocks: Tensor) -> Tensor:
        """Return the entries of each row's blocks. Those of padding are negative."""
        size = self._spec.candidate_block_size
        return (blocks[..., None] * size + torch.arange(size, device=blocks.device)).flatten(1)

    def _best_blocks(self, scores: Tensor, counts: Tensor) -> Tensor:
        size = self._spec.candidate_block_size
        peaks = hide_rest(scores, counts).unflatten(1, (-1, size)).amax(dim=2)
        blocks = (counts + size - 1) // size
        peaks.scatter_(1, (blocks[:, None] - 1).clamp(min=0), torch.inf)
        return best(self._top_k, peaks, blocks, self._spec.candidate_blocks)
