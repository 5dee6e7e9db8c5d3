"""Log-probabilities of given tokens and of the likeliest, from a survey of the logits."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.api import Scores
from deepinfer_nvidia.kernels.chunks import (
    MAX_LIKELIEST,
    Chunks,
    find_likeliest,
    load_partials,
    log_sum_exp,
)
from deepinfer_nvidia.kernels.launch import await_inputs, launch


@triton.jit(do_not_specialize=["top_k"], do_not_specialize_on_alignment=["token_ids"])
def _score(
    logits: tl.tensor,
    best: tl.tensor,
    ids: tl.tensor,
    masses: tl.tensor,
    token_ids: tl.tensor,
    normalizers: tl.tensor,
    chosen: tl.tensor,
    top_ids: tl.tensor,
    top: tl.tensor,
    top_k: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    normalizer = log_sum_exp(load_partials(masses, float("-inf"), VOCAB))
    tl.store(normalizers + row, normalizer)
    tl.store(chosen + row, tl.load(logits + row * VOCAB + tl.load(token_ids + row)) - normalizer)
    values, tokens = find_likeliest(logits, best, ids, top_k, VOCAB)
    ranks = tl.arange(0, MAX_LIKELIEST)
    tl.store(top + row * top_k + ranks, values - normalizer, ranks < top_k)
    tl.store(top_ids + row * top_k + ranks, tokens, ranks < top_k)


def score(logits: Tensor, chunks: Chunks, token_ids: Tensor, top_k: int) -> tuple[Scores, Tensor]:
    """Also return each row's normaliser. `top_k` is at most MAX_LIKELIEST."""
    count, vocab = logits.shape
    normalizers, top_ids = (
        logits.new_empty(count),
        logits.new_empty(count, top_k, dtype=torch.int64),
    )
    scores = Scores(logits.new_empty(count), top_ids, logits.new_empty(count, top_k))
    launch(
        _score,
        (count,),
        *(logits, *chunks, token_ids.contiguous(), normalizers),
        *(scores.chosen, scores.top_ids, scores.top, top_k, vocab),
        enable_fp_fusion=False,
    )
    return scores, normalizers
