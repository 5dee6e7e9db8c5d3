"""One layer's selection, taken a few tokens at a time so that their scores fit a fixed scratch."""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_core.api import Batch, GlobalCache, Selection, SparseAttentionSpec
from deepinfer_nvidia.hopper.score import hopper_score
from deepinfer_nvidia.kernels.launch import cdiv, is_hopper, launch, multiprocessors, power_of_two
from deepinfer_nvidia.v41 import indexer, tiles
from deepinfer_nvidia.v41.entries import padded_width

SCRATCH_BYTES = 512 << 20
# So many tokens of a sequence share the unpacking of its keys.
TOKENS_PER_PROGRAM = 4
PROGRAMS_PER_MULTIPROCESSOR = 12
MIN_KEYS_PER_PROGRAM = 512


class Selector:
    def __init__(
        self, spec: SparseAttentionSpec, cache: GlobalCache, batch: Batch, places: Tensor
    ) -> None:
        self.spec, self.cache, self.batch, self.places = spec, cache, batch, places
        self.block_size = spec.candidate_block_size or 8
        self.room = power_of_two(self.block_size)

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        rotary: Tensor,
        within: Tensor | None,
        pick_blocks: bool,
    ) -> Selection:
        spec, tokens = self.spec, len(queries)
        queries = self._prepare(queries, rotary)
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
            listed = None if within is None else within[part]
            if peaks is not None and picked is not None:
                self._choose(peaks, picked[part], first, size=1, force_newest=True)
            if peaks is not None and by_peaks:
                listed = self._choose(peaks, torch.empty_like(entries[part]), first, size=1)
            self._choose(ranks, entries[part], first, self.block_size, listed, gather=by_peaks)
        return Selection(self.cache, entries, picked)

    def _prepare(self, queries: Tensor, rotary: Tensor) -> Tensor:
        spec = self.spec
        shape = max(power_of_two(spec.index_heads), 16), padded_width(spec.index_dim)
        out = queries.new_empty(len(queries), *shape)
        launch(
            indexer.prepare_queries,
            (len(queries),),
            *(queries, out, rotary, self.places, queries.stride(0)),
            *(spec.index_heads, spec.index_dim, spec.rope_dim, *shape),
            enable_fp_fusion=False,
        )
        return out

    def _score(
        self,
        queries: Tensor,
        weights: Tensor,
        within: Tensor | None,
        ranks: Tensor,
        peaks: Tensor | None,
        part: slice,
    ) -> None:
        spec, table, keys = self.spec, self.batch.page_table, self.cache.index_keys
        tokens, together = part.stop - part.start, TOKENS_PER_PROGRAM if within is None else 1
        wanted = PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(keys.device) * together
        splits = min(cdiv(wanted, tokens), cdiv(ranks.shape[1], MIN_KEYS_PER_PROGRAM))
        arguments = (
            *(queries, weights, self.places, keys, table, within, ranks, peaks),
            *(part.start, part.stop, weights.stride(0), table.stride(0)),
            *(ranks.shape[1] // self.room, (spec.index_heads * spec.index_dim) ** -0.5),
            *(self.cache.ratio, keys.shape[1], None if within is None else within.shape[1]),
            together,
        )
        shape = spec.index_heads, spec.index_dim, self.block_size
        if is_hopper(keys.device) and shape == (32, 128, 8):
            launch(hopper_score, (tokens, splits), *arguments, maxnreg=168)
            return
        tile = tiles.for_scores(together)
        launch(
            indexer.score,
            (tokens, splits),
            *(*arguments, spec.index_heads, *queries.shape[1:], self.block_size),
            max(tile.n, self.room),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _choose(
        self,
        ranks: Tensor,
        out: Tensor,
        first: int,
        size: int,
        listed: Tensor | None = None,
        *,
        gather: bool = False,
        force_newest: bool = False,
    ) -> Tensor:
        length = listed.shape[1] * self.room if gather and listed is not None else ranks.shape[1]
        head, chunk, warps = tiles.for_choice(len(out), length)
        launch(
            indexer.choose,
            (len(out),),
            *(ranks, listed, out, self.places, first, ranks.stride(0), self.cache.ratio),
            *(self.block_size, size, 0 if listed is None else listed.shape[1], gather),
            *(force_newest, out.shape[1], head, chunk),
            num_warps=warps,
            num_stages=1,
        )
        return out
