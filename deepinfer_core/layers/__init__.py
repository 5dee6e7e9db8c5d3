"""The layers that models are made of.

A layer knows its checkpoint tensors, their format, its share of them and its cost, and is the only
code that loads a weight or calls a backend. See docs/plugins.md.
"""

from deepinfer_core.api import (
    GELU,
    Activation,
    Batch,
    GroupedRouting,
    LatentAttentionSpec,
    Settings,
    StartupError,
)
from deepinfer_core.layers.attention import Attention, SelfAttention
from deepinfer_core.layers.config import (
    MAX_EXPERTS,
    MAX_LAYERS,
    DecoderConfig,
    ExpertCount,
    LayerCount,
    MoEConfig,
    Size,
)
from deepinfer_core.layers.decoder import Decoder, DecoderLayer
from deepinfer_core.layers.delta_net import GatedDeltaNet, LinearAttention
from deepinfer_core.layers.embedding import Embedding, LMHead
from deepinfer_core.layers.gated_attention import GatedSelfAttention
from deepinfer_core.layers.latent_attention import MLA, LatentSelfAttention
from deepinfer_core.layers.linear import Linear
from deepinfer_core.layers.matrix import BiasedStack, ExpertMatrices, Matrix, Plain, StackedMatrices
from deepinfer_core.layers.mlp import MLP, UnfusedMLP, gated_mlp, gelu
from deepinfer_core.layers.model import CausalLM, LayeredArchitecture
from deepinfer_core.layers.module import Module, Operation, Parameter
from deepinfer_core.layers.moe import (
    GatedExpert,
    GroupedMoE,
    MoE,
    RoutedExperts,
    expert_matrices,
    shared_expert,
)
from deepinfer_core.layers.norm import RMSNorm
from deepinfer_core.layers.residual import ResidualStream
from deepinfer_core.layers.rope import RopeParameters, RotaryEmbedding
from deepinfer_core.layers.routing import RoutingRecorder

__all__ = [
    "GELU",
    "MAX_EXPERTS",
    "MAX_LAYERS",
    "MLA",
    "MLP",
    "Activation",
    "Attention",
    "Batch",
    "BiasedStack",
    "CausalLM",
    "Decoder",
    "DecoderConfig",
    "DecoderLayer",
    "Embedding",
    "ExpertCount",
    "ExpertMatrices",
    "GatedDeltaNet",
    "GatedExpert",
    "GatedSelfAttention",
    "GroupedMoE",
    "GroupedRouting",
    "LMHead",
    "LatentAttentionSpec",
    "LatentSelfAttention",
    "LayerCount",
    "LayeredArchitecture",
    "Linear",
    "LinearAttention",
    "Matrix",
    "MoE",
    "MoEConfig",
    "Module",
    "Operation",
    "Parameter",
    "Plain",
    "RMSNorm",
    "ResidualStream",
    "RopeParameters",
    "RotaryEmbedding",
    "RoutedExperts",
    "RoutingRecorder",
    "SelfAttention",
    "Settings",
    "Size",
    "StackedMatrices",
    "StartupError",
    "UnfusedMLP",
    "expert_matrices",
    "gated_mlp",
    "gelu",
    "shared_expert",
]
