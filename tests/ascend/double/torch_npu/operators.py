"""The operators, each with only the arguments and modes that the plugin has a use for."""

import torch

from .npu import kernel

__all__ = [
    "npu_fused_infer_attention_score",
    "npu_grouped_matmul",
    "npu_moe_init_routing_v2",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_scatter_nd_update_",
    "npu_swiglu",
]

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def _dense(*tensors, types=FLOATS):
    assert all(t.is_contiguous() and t.numel() for t in tensors), "strided or empty"
    assert len({t.dtype for t in tensors}) == 1 and tensors[0].dtype in types


@kernel
def npu_rms_norm(self, gamma, epsilon):
    _dense(self, gamma)
    assert self.dim() >= 2 and gamma.shape == self.shape[-1:]
    factor = (self.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (self * factor * gamma).to(self.dtype), factor


@kernel
def npu_swiglu(self):
    _dense(self)
    gate, up = self.float().unflatten(-1, (2, -1)).unbind(-2)
    return (gate * gate.sigmoid() * up).to(self.dtype)


@kernel
def npu_rotary_mul(self, r1, r2):
    _dense(self, r1, r2)
    batch, tokens, heads, size = self.shape
    assert batch < 1000 and heads < 1000 and size < 896 and size % 2 == 0
    assert r1.shape == r2.shape == (1, tokens, 1, size) and r1.abs().max() <= 1
    low, high = self.chunk(2, dim=-1)
    return r1 * self + r2 * torch.cat([-high, low], dim=-1)


@kernel
def npu_scatter_nd_update_(self, indices, updates):
    assert indices.dim() >= 2 and indices.dtype in (torch.int32, torch.int64)
    assert updates.dtype == self.dtype
    assert updates.shape == indices.shape[:-1] + self.shape[indices.shape[-1] :]
    assert (indices >= 0).all()
    return self.index_put_(indices.unbind(-1), updates)


@kernel
def npu_moe_init_routing_v2(
    x,
    expert_idx,
    *,
    expert_num,
    expert_tokens_num_type,
    expert_tokens_num_flag,
    active_expert_range,
    row_idx_type,
):
    _dense(x)
    _dense(expert_idx, types=[torch.int32])
    (tokens, k), (start, end), ids = expert_idx.shape, active_expert_range, expert_idx.flatten()
    assert x.dim() == 2 and len(x) == tokens and 0 <= start < end <= expert_num <= 10240
    assert (expert_tokens_num_type, expert_tokens_num_flag, row_idx_type) == (1, True, 0)
    assert ((ids >= 0) & (ids < expert_num)).all()
    order = ids.argsort(stable=True)
    order = order[(ids[order] >= start) & (ids[order] < end)]
    rows, places = x.new_full((len(ids), x.shape[1]), torch.nan), torch.full_like(ids, -1)
    rows[: len(order)], places[order] = x[order // k], torch.arange(len(order)).int()
    sizes = ids.bincount(minlength=expert_num)[start:end]
    return rows, places, sizes, torch.full(ids.shape, torch.nan)


@kernel
def npu_grouped_matmul(x, weight, *, group_list, split_item, group_type, group_list_type):
    [rows], [stack] = x, weight
    _dense(rows, stack if stack.is_contiguous() else stack.mT)
    _dense(group_list, types=[torch.int64])
    assert split_item in (2, 3) and (group_type, group_list_type) == (0, 0)
    assert rows.dim() == 2 and stack.dim() == 3 and group_list.shape == stack.shape[:1]
    ends = group_list.tolist()
    assert len(ends) <= 1024 and [0, *ends, len(rows)] == sorted([0, *ends, len(rows)])
    out = rows.new_full((len(rows), stack.shape[2]), torch.nan)
    for matrix, start, end in zip(stack, [0, *ends], ends, strict=False):
        out[start:end] = rows[start:end].float() @ matrix.float()
    return [out]


@kernel
def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask,
    actual_seq_lengths_kv,
    block_table,
    num_heads,
    scale,
    input_layout,
    num_key_value_heads,
    sparse_mode,
    block_size,
):
    _dense(query, key, value, types=(torch.float16, torch.bfloat16))
    _dense(block_table, types=[torch.int32])
    (batch, tokens, width), [length] = query.shape, actual_seq_lengths_kv
    size, group, used = width // num_heads, num_heads // num_key_value_heads, -(-length // 128)
    assert input_layout == "BSH" and size % 16 == 0 and size <= 512 and group <= 64
    assert key.shape == value.shape == (len(key), block_size, num_key_value_heads * size)
    assert block_size == 128 and type(length) is int
    assert len(block_table) == batch and block_table.shape[1] >= used and batch * used <= len(key)
    assert (block_table >= 0).all()

    hidden = torch.zeros(batch, 1, 1, 1, length, dtype=torch.bool)
    if atten_mask is not None:
        _dense(atten_mask, types=[torch.bool])
    if tokens > 1:
        assert sparse_mode == 3 and tokens <= length and atten_mask.shape == (2048, 2048)
        assert atten_mask[:2, :2].tolist() == [[False, True], [False, False]]
        hidden = torch.arange(length) > torch.arange(length - tokens, length)[:, None]
    elif atten_mask is not None:
        assert atten_mask.shape[:3] == (batch, 1, 1)
        assert atten_mask.shape[3] >= block_table.shape[1] * block_size
        hidden = atten_mask[:, None, ..., :length]

    keys, values = (
        cache[block_table].flatten(1, 2)[:, :length].unflatten(2, (-1, size)).float()
        for cache in (key, value)
    )
    queries = query.float().unflatten(2, (-1, group, size))
    scores = torch.einsum("bthgd,bkhd->bhgtk", queries, keys) * scale
    # A mask is no shield from NaN: it is added, and hidden values are multiplied by zero.
    weights = (scores + torch.where(hidden, -torch.inf, 0)).softmax(-1)
    out = torch.einsum("bhgtk,bkhd->bthgd", weights, values).flatten(2)
    return out.to(query.dtype).contiguous(), torch.zeros(0)
