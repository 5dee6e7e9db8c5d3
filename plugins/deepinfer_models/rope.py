"""The rotary tables of the ordinary families."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from deepinfer_core.api import StartupError
from deepinfer_models.decoder_config import DecoderConfig


def frequencies(config: DecoderConfig) -> Tensor:
    """Return [head_dim / 2] float32: the angle by which one position turns each pair."""
    rope = config.rope_parameters
    kind = rope.get("rope_type", rope.get("type", "default"))
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    try:
        plain: Tensor = 1.0 / rope.get("rope_theta", config.rope_theta) ** exponents
        if kind == "default":
            return plain
        if kind == "linear":
            return plain / float(rope["factor"])
        if kind == "llama3":
            # Pairs that turn often within the original context keep their speed, those that
            # turn seldom are slowed by the whole factor, and those between are blended.
            turns = rope["original_max_position_embeddings"] / (2 * math.pi / plain)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept: Tensor = ((turns - low) / (high - low)).clamp(0, 1)
            return (1 - kept) * plain / float(rope["factor"]) + kept * plain
    except (KeyError, TypeError, ValueError) as error:
        raise StartupError(f"config.json: {kind} RoPE lacks a valid parameter: {error}") from None
    raise StartupError(f"RoPE type {kind!r} is not supported; default, linear and llama3 are")


def rotary_table(frequencies: Tensor, positions: int) -> Tensor:
    """Return the table that `Rotary` describes."""
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=-1)
