"""The language model in float64, straight from its definition: one sequence, dense masks, no cache.

It shares nothing with the engine's but Engram's constants, which are checked bit for bit elsewhere.
"""

import json
import math

import torch
from safetensors.torch import load_file
from torch.nn.functional import silu, softplus

from deepinfer_v41 import engram
from deepinfer_v41.config import read_config

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


class Oracle:
    def __init__(self, folder):
        self.c = read_config(json.loads((folder / "config.json").read_text())).text
        self.token_map = engram.read_token_map(folder, self.c)
        stored = {}
        for shard in folder.glob("*.safetensors"):
            stored |= load_file(shard)
        self.w = {name.removesuffix(".weight"): _values(stored, name) for name in stored}

    def logprobs(self, tokens, *, decoder_from=0, hit=0):
        """Return a row for each position from `decoder_from` on.

        With `hit`, the global entries of that many tokens are exact, and all else begins one window
        before their end.
        """
        self.cached, self.hit = {}, 0
        if hit:
            self._run(tokens[:hit], 0, 0)
            self.cached, self.hit = self.written, hit
        return self._run(tokens, max(0, hit - self.c.sliding_window), decoder_from)

    def _run(self, tokens, first, decoder_from):
        c, w = self.c, self.w
        self.written, self.candidates = {}, None
        at = torch.arange(first, len(tokens))
        streams = w["embed"][tokens[first:]][:, None].repeat(1, c.hc_mult, 1)
        pre = torch.eye(c.hc_mult).double()[0].expand(len(at), -1)
        for layer in range(c.num_hidden_layers):
            p = f"layers.{layer}."
            if layer in c.engram_layer_ids:
                streams = self._engram(streams, layer, tokens, at)
            for part in ("attn", "ffn"):
                x = self._norm(torch.einsum("tj,tjd->td", pre, streams), f"{p}{part}_norm")
                if part == "attn" and layer in c.kv_source_layer_ids:
                    self._compress(x, layer, at)
                    if layer == max(c.kv_source_layer_ids):
                        x, streams, at = (t[at >= decoder_from] for t in (x, streams, at))
                pre, post, comb = self._mixes(streams, f"{p}hc_{part}")
                y = self._attend(x, layer, at) if part == "attn" else self._experts(x, p + "ffn.")
                streams = post[..., None] * y[:, None] + torch.einsum("tjk,tjd->tkd", comb, streams)
        final = self._norm(torch.einsum("tj,tjd->td", pre, streams), "norm")
        return (final @ w["head"].T).log_softmax(-1).float()

    def _mixes(self, streams, name):
        n, eps = self.c.hc_mult, self.c.hc_eps
        scales = self.w[name + "_scale"].repeat_interleave(torch.tensor([n, n, n * n]))
        z = (
            self._norm(streams.flatten(1)) @ self.w[name + "_fn"].T * scales
            + self.w[name + "_base"]
        )
        comb = z[:, 2 * n :].view(-1, n, n).softmax(2) + eps
        for iteration in range(self.c.hc_sinkhorn_iters):
            if iteration:
                comb = comb / (comb.sum(2, keepdim=True) + eps)
            comb = comb / (comb.sum(1, keepdim=True) + eps)
        return z[:, :n].sigmoid() + eps, 2 * z[:, n : 2 * n].sigmoid(), comb

    def _compress(self, x, layer, at):
        w, p, r = self.w, f"layers.{layer}.attn.", self.c.compress_ratios[layer]
        x = x[at >= self.hit]
        groups = x[: len(x) // r * r].unflatten(0, (-1, r))
        shares = (groups @ w[p + "compressor.wgate"].T).softmax(1) if r > 1 else 1
        latents = (shares * (groups @ w[p + "compressor.wkv"].T)).sum(1)
        latents = self._norm(latents, p + "compressor.norm")
        keys = self._norm(latents @ w[p + "indexer.wk"].T, p + "indexer.k_norm")
        firsts = self.hit + r * torch.arange(len(groups))
        made = [self._rotate(each[:, None], firsts, True)[:, 0] for each in (latents, keys)]
        if self.hit:
            made = [torch.cat(pair) for pair in zip(self.cached[layer], made, strict=True)]
        self.entries, self.keys = self.written[layer] = made

    def _select(self, x, low_rank, layer, at):
        c, w, p = self.c, self.w, f"layers.{layer}.attn.indexer."
        queries = (low_rank @ w[p + "wq_b"].T).view(len(x), c.index_n_heads, -1)
        products = (self._rotate(queries, at, True) @ self.keys.T).relu()
        scores = torch.einsum("th,thj->tj", x @ w[p + "weights_proj"].T, products).tolist()
        self.selected = torch.zeros(len(x), len(self.keys), dtype=torch.bool)
        picked, size = {}, c.candidate_block_size
        for row, t in enumerate(at.tolist()):
            visible = range((t + 1) // c.compress_ratios[layer])
            ranked = sorted(visible, key=lambda j: -scores[row][j])
            if self.candidates:
                ranked = [j for j in ranked if j // size in self.candidates[t]]
            self.selected[row, ranked[: c.index_topk]] = True
            if layer == c.candidate_source_layer_id:
                blocks = dict.fromkeys(j // size for j in [*visible[-1:], *ranked])
                picked[t] = list(blocks)[: c.candidate_topk_blocks]
        self.candidates = self.candidates or picked

    def _attend(self, x, layer, at):
        c, w, p = self.c, self.w, f"layers.{layer}.attn."
        far = c.compress_ratios[layer] > 0
        low_rank = self._norm(x @ w[p + "wq_a"].T, p + "q_norm")
        queries = self._rotate((low_rank @ w[p + "wq_b"].T).view(len(x), -1, c.head_dim), at, far)
        entries = self._norm(x @ w[p + "wkv"].T, p + "kv_norm")
        entries = self._rotate(entries[:, None], at, far)[:, 0]
        seen = (at <= at[:, None]) & (at > at[:, None] - c.sliding_window)
        if layer in c.index_source_layer_ids:
            self._select(x, low_rank, layer, at)
        if far:
            entries, seen = torch.cat([entries, self.entries]), torch.cat([seen, self.selected], 1)
        masses = (queries @ entries.T / math.sqrt(c.head_dim)).exp() * seen[:, None]
        heads = masses @ entries / (masses.sum(2) + w[p + "attn_sink"].exp())[..., None]
        groups = self._rotate(heads, -at, far).reshape(len(x), c.o_groups, -1)
        blocks = w[p + "wo_a"].unflatten(0, (c.o_groups, -1))
        return torch.einsum("tgi,goi->tgo", groups, blocks).flatten(1) @ w[p + "wo_b"].T

    def _experts(self, x, p):
        c, w, limit = self.c, self.w, self.c.swiglu_limit or math.inf

        def expert(name):
            gate, up = x @ w[f"{p}{name}.w1"].T, x @ w[f"{p}{name}.w3"].T
            return silu(gate.clamp(max=limit)) * up.clamp(-limit, limit) @ w[f"{p}{name}.w2"].T

        scores = softplus(x @ w[p + "gate"].T).sqrt()
        best = (scores + w[p + "gate.bias"]).topk(c.num_experts_per_tok).indices
        shares = scores * torch.zeros_like(scores).scatter(1, best, 1)
        if c.num_experts_per_tok > 1:
            shares = shares / shares.sum(1, keepdim=True)
        shares = c.routed_scaling_factor * shares
        routed = (shares[:, [e]] * expert(f"experts.{e}") for e in range(c.n_routed_experts))
        return sum(routed) + expert("shared_experts")

    def _engram(self, streams, layer, tokens, at):
        c, w, p = self.c, self.w, f"layers.{layer}.engram."
        factors, moduli = engram.multipliers(c, layer), engram.primes(c)[layer]
        rows = []
        for t in at.tolist():
            hashed, offset = self.token_map[tokens[t]] * factors[0], 0
            for back, primes in enumerate(moduli, 1):
                token = tokens[t - back] if t >= back else c.engram_pad_token_id
                hashed ^= self.token_map[token] * factors[back]
                for prime in primes:
                    rows.append(offset + hashed % prime)
                    offset += prime
        parts = w[p + "embed"][rows].view(len(at), -1) @ w[p + "wkv"].T
        keys, value = parts.view(len(at), -1, c.hidden_size).split(c.hc_mult, 1)
        match = self._norm(streams, p + "q_weight") * self._norm(keys, p + "k_weight")
        match = match.sum(2, keepdim=True) / math.sqrt(c.hidden_size)
        return streams + (match.sign() * match.abs().clamp(min=1e-6).sqrt()).sigmoid() * value

    def _norm(self, x, gain=None):
        x = x / (x.square().mean(-1, keepdim=True) + self.c.rms_norm_eps).sqrt()
        return x * self.w[gain] if gain else x

    def _rotate(self, x, at, far):
        c, dim = self.c, self.c.qk_rope_head_dim
        base, pair = c.compress_rope_theta if far else c.rope_theta, torch.arange(dim // 2).double()
        speeds = base ** (-2 * pair / dim)
        if far and (yarn := c.rope_scaling):
            low, high = (
                dim
                * math.log(yarn.original_max_position_embeddings / (2 * math.pi * turns))
                / (2 * math.log(base))
                for turns in (yarn.beta_fast, yarn.beta_slow)
            )
            low, high = max(math.floor(low), 0), min(math.ceil(high), dim - 1)
            ramp = ((pair - low) / (high - low)).clamp(0, 1)
            speeds = speeds * (1 - ramp + ramp / yarn.factor)
        tail = torch.view_as_complex(x[..., -dim:].unflatten(-1, (-1, 2)).contiguous())
        turned = tail * torch.exp(1j * at[:, None, None] * speeds)
        return torch.cat([x[..., :-dim], torch.view_as_real(turned).flatten(-2)], -1)


def _values(stored, name):
    data, scales = stored[name], stored.get(name.removesuffix("weight") + "scale")
    if data.dtype == torch.int8:
        data = torch.stack([E2M1[data.long() & 15], E2M1[data.long() >> 4 & 15]], -1).flatten(1)
    if scales is None:
        return data.double()
    for axis in (0, 1):
        scales = scales.double().repeat_interleave(data.shape[axis] // scales.shape[axis], axis)
    return data.double() * scales
