"""One layer's selection, taken a few tokens at a time so that their scores fit a fixed scratch."""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_core.api import Batch, GlobalCache, Selection, SparseAttentionSpec
from deepinfer_nvidia.csrc import index_scores
from deepinfer_nvidia.csrc.driver import pack
from deepinfer_nvidia.kernels.launch import cdiv, is_hopper, launch, multiprocessors, power_of_two
from deepinfer_nvidia.v41 import indexer, tiles
from deepinfer_nvidia.v41.choice import Rows, choose
from deepinfer_nvidia.v41.entries import padded_width

SCRATCH_BYTES = 512 << 20
# So many tokens of a sequence share the unpacking of its keys.
TOKENS_PER_PROGRAM = 4
# Programs come in several waves, which evens out their lengths, only if each has the usual keys.
MIN_KEYS_PER_PROGRAM, USUAL_KEYS_PER_PROGRAM, MAX_WAVES = 512, 2048, 8


class Selector:
    def __init__(
        self, spec: SparseAttentionSpec, cache: GlobalCache, batch: Batch, places: Tensor
    ) -> None:
        self.spec, self.cache, self.batch, self.places = spec, cache, batch, places
        self.block_size = spec.candidate_block_size or 8
        self.room, keys = indexer.room_of(self.block_size), cache.index_keys
        fits = (spec.index_heads, spec.index_dim, self.block_size) == index_scores.SHAPE
        self.in_fp8 = is_hopper(keys.device) and fits and keys.shape[1] % self.block_size == 0

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        rotary: Tensor,
        within: Tensor | None,
        pick_blocks: bool,
    ) -> Selection:
        spec, tokens = self.spec, len(queries)
        queries, weights = self._prepare(queries, weights, rotary)
        blocks = cdiv(self.batch.max_seq_len // self.cache.ratio + 1, self.block_size)
        if within is not None:
            within, blocks = within.contiguous(), min(blocks, within.shape[1])
        by_peaks = within is None and blocks > 2 * spec.top_k
        # Whole tiles are written, and no tile has more blocks than this.
        blocks = cdiv(blocks, 256) * 256
        fitting = SCRATCH_BYTES // (2 * blocks * (self.room + 1))
        step = cdiv(cdiv(tokens, cdiv(tokens, max(fitting, 1))), 4) * 4 if tokens else 1

        ranks = queries.new_empty(min(step, tokens), blocks * self.room, dtype=torch.uint16)
        peaks = ranks.new_empty(len(ranks), blocks) if by_peaks or pick_blocks else None
        entries = self.places.new_empty(tokens, spec.top_k)
        picked = entries.new_empty(tokens, spec.candidate_blocks) if pick_blocks else None
        for first in range(0, tokens, step):
            part = slice(first, min(first + step, tokens))
            self._score(queries, weights, within, ranks, peaks, part)
            rows = Rows(self.places, first, self.cache.ratio, self.block_size)
            listed = None if within is None else within[part]
            if peaks is not None and picked is not None:
                choose(peaks, picked[part], rows, force_newest=True)
            if peaks is not None and by_peaks:
                listed = choose(peaks, torch.empty_like(entries[part]), rows)
            size, room = self.block_size, self.room
            choose(ranks, entries[part], rows, size=size, room=room, listed=listed, gather=by_peaks)
        return Selection(self.cache, entries, picked)

    def _prepare(self, queries: Tensor, weights: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        spec = self.spec
        shape = max(power_of_two(spec.index_heads), 16), padded_width(spec.index_dim)
        out = queries.new_empty(len(queries), *shape, dtype=torch.uint8 if self.in_fp8 else None)
        out_weights = out.new_empty(out.shape[:2], dtype=torch.float32)
        launch(
            indexer.prepare_queries,
            (len(queries),),
            *(queries, out, rotary, self.places, weights, out_weights),
            *(queries.stride(0), weights.stride(0)),
            *(spec.index_heads, spec.index_dim, spec.rope_dim, *shape),
            enable_fp_fusion=False,
        )
        return out, out_weights

    def _score(
        self,
        queries: Tensor,
        weights: Tensor,
        within: Tensor | None,
        ranks: Tensor,
        peaks: Tensor | None,
        part: slice,
    ) -> None:
        table, keys, ratio = self.batch.page_table, self.cache.index_keys, self.cache.ratio
        tokens, together = part.stop - part.start, TOKENS_PER_PROGRAM if within is None else 1
        wave = index_scores.resident(together) * multiprocessors(keys.device) * together
        waves = min(max(tokens * ranks.shape[1] // (wave * USUAL_KEYS_PER_PROGRAM), 1), MAX_WAVES)
        splits = min(max(waves * wave // tokens, 1), cdiv(ranks.shape[1], MIN_KEYS_PER_PROGRAM))
        row_blocks, listed = (
            ranks.shape[1] // self.room,
            None if within is None else within.shape[1],
        )
        if self.in_fp8:
            tensors = queries, keys, weights, self.places, table, within, ranks, peaks
            sizes = part.start, tokens, splits, row_blocks, ratio, keys.shape[1], listed
            index_scores.module(together).launch(
                "index_scores",
                pack("8Pq7i", *tensors, table.stride(0), *sizes),
                blocks=tokens * splits,
                threads=128,
            )
            return
        tile = tiles.for_scores(together)
        launch(
            indexer.score,
            (tokens, splits),
            *(queries, weights, self.places, keys, table, within, ranks, peaks),
            *(part.start, part.stop, table.stride(0), row_blocks, ratio, keys.shape[1], listed),
            *(together, *queries.shape[1:], self.block_size, max(tile.n, self.room)),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
