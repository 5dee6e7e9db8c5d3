"""Linear attention by the gated delta rule. The backend owns the recurrent state's layout."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from deepinfer_core.api.batch import Batch, StateSpec

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class DeltaRuleSpec:
    num_layers: int
    num_key_heads: int
    num_value_heads: int
    """Each query and key head serves `group` consecutive value heads."""
    key_dim: int
    value_dim: int
    conv_width: int
    eps: float
    """Of the output's norm."""
    rollback: int = 0
    """See `BuildContext.rollback`."""

    @property
    def group(self) -> int:
        return self.num_value_heads // self.num_key_heads

    @property
    def widths(self) -> tuple[int, int, int]:
        """The channels of the queries, the keys and the values."""
        keys = self.num_key_heads * self.key_dim
        return keys, keys, self.num_value_heads * self.value_dim


class DeltaInputs(NamedTuple):
    """What the projections give, by key head.

    These may be views. The last axis is contiguous, and the two of a pair have the same strides.
    """

    queries: Tensor
    keys: Tensor
    """[T, key heads, key_dim]"""
    values: Tensor
    gates: Tensor
    """[T, key heads, group * value_dim]"""
    strengths: Tensor
    steps: Tensor
    """[T, key heads, group]"""


class DeltaLayer(NamedTuple):
    """One layer's weights, all float32 and contiguous."""

    number: int
    """Which of the spec's layers it is."""
    taps: Tensor
    """[conv_width, channels of `widths`]. The last tap meets the token itself."""
    log_rate: Tensor
    step_bias: Tensor
    """[value heads]"""
    gain: Tensor
    """[value_dim]"""


class DeltaRule(ABC):
    """The mixing of tokens in Gated DeltaNet, for all such layers of one model.

    Queries, keys and values go through a causal convolution and SiLU. Each query and key head x
    becomes x / sqrt(|x|^2 + 1e-6), and queries are also divided by sqrt(key_dim). All three are
    then rounded to the engine's type. Each value head keeps a float32 matrix S, zero at position 0,
    and does this for every token:

        S = S * exp(-exp(log_rate) * softplus(step + step_bias))
        S = S + sigmoid(strength) * (value - S key) key^T
        output = rms_norm(S query) * gain * silu(gate)

    A token cannot be taken out of S again. So the stored S stays at least `rollback` positions
    behind, and the tokens since are kept in a ring, from which every step runs them again.
    """

    state: Mapping[str, StateSpec]

    @abstractmethod
    def plan(self, batch: Batch, state: Mapping[str, Tensor]) -> Any:
        """Begin a step. It may write `state`, so every layer must then run, and only once."""

    @abstractmethod
    def run(self, inputs: DeltaInputs, layer: DeltaLayer, plan: Any) -> Tensor:
        """Return [T, value heads * value_dim], and keep what later tokens need."""
