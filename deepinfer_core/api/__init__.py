"""What a plugin programs against. Importing it does not import torch."""

from deepinfer_core.api.attention import (
    DENSE_FEATURES,
    AttentionBackend,
    DenseAttention,
    DenseAttentionSpec,
    Rotary,
)
from deepinfer_core.api.backends import Backends
from deepinfer_core.api.batch import Batch, PromptChunk, StateSpec
from deepinfer_core.api.constraint import Constraint, ConstraintEngine, Matcher, Vocabulary
from deepinfer_core.api.cost import Cost, Work
from deepinfer_core.api.delta_rule import DeltaInputs, DeltaLayer, DeltaRule, DeltaRuleSpec
from deepinfer_core.api.dispatch import Dispatch, Mixture, Placed
from deepinfer_core.api.drafter import (
    Budgets,
    Drafter,
    DrafterContext,
    DrafterSpec,
    Drafting,
    DraftPolicy,
    Drafts,
    Outcome,
)
from deepinfer_core.api.engine import Engine
from deepinfer_core.api.errors import EngineDeadError, RequestError, SettingsError, StartupError
from deepinfer_core.api.gemm import Experts, Gemm, Layer, MovableExperts, Rewritable
from deepinfer_core.api.heap import frozen_heap
from deepinfer_core.api.hooks import Command, KnownModel, Offer, Target, hookimpl
from deepinfer_core.api.latent_attention import LatentAttention, LatentAttentionSpec, LatentLayer
from deepinfer_core.api.layer_ops import GroupedRouting, LayerOps
from deepinfer_core.api.link import HostLink
from deepinfer_core.api.model import Architecture, BoundedReplay, BuildContext, Hidden, Model
from deepinfer_core.api.notation import Call, Channels, Notation, Tool
from deepinfer_core.api.offload import ExpertOffload, Footprint, Residency
from deepinfer_core.api.params import SamplingParams
from deepinfer_core.api.platform import Memory, Platform, TokenPlaces
from deepinfer_core.api.prompt import (
    ChatFormat,
    Media,
    Message,
    Prompt,
    PromptCodec,
    PromptEncoder,
    ReplyFormat,
    TiktokenRules,
)
from deepinfer_core.api.ranks import Ranks, TensorGroup
from deepinfer_core.api.record import Options
from deepinfer_core.api.results import Output, Result, Update
from deepinfer_core.api.sampler import Draws, Sampler, SamplingNeeds, SamplingTable, Scores
from deepinfer_core.api.settings import Settings
from deepinfer_core.api.store import CacheStore, Entries
from deepinfer_core.api.v41.draft_stages import DraftStages
from deepinfer_core.api.v41.residual import (
    Engram,
    EngramSpec,
    HyperConnection,
    HyperConnectionSpec,
    Residual,
)
from deepinfer_core.api.v41.sparse_attention import (
    GlobalCache,
    Selection,
    SparseAttention,
    SparseAttentionSpec,
    WindowLayer,
)
from deepinfer_core.api.weights import (
    GELU,
    SWIGLU,
    Activation,
    MatrixKind,
    MlpWeights,
    Quantization,
    TensorPart,
    TensorSpec,
    Weight,
    WeightFormat,
    Weights,
)

__all__ = [
    "DENSE_FEATURES",
    "GELU",
    "SWIGLU",
    "Activation",
    "Architecture",
    "AttentionBackend",
    "Backends",
    "Batch",
    "BoundedReplay",
    "Budgets",
    "BuildContext",
    "CacheStore",
    "Call",
    "Channels",
    "ChatFormat",
    "Command",
    "Constraint",
    "ConstraintEngine",
    "Cost",
    "DeltaInputs",
    "DeltaLayer",
    "DeltaRule",
    "DeltaRuleSpec",
    "DenseAttention",
    "DenseAttentionSpec",
    "Dispatch",
    "DraftPolicy",
    "DraftStages",
    "Drafter",
    "DrafterContext",
    "DrafterSpec",
    "Drafting",
    "Drafts",
    "Draws",
    "Engine",
    "EngineDeadError",
    "Engram",
    "EngramSpec",
    "Entries",
    "ExpertOffload",
    "Experts",
    "Footprint",
    "Gemm",
    "GlobalCache",
    "GroupedRouting",
    "Hidden",
    "HostLink",
    "HyperConnection",
    "HyperConnectionSpec",
    "KnownModel",
    "LatentAttention",
    "LatentAttentionSpec",
    "LatentLayer",
    "Layer",
    "LayerOps",
    "Matcher",
    "MatrixKind",
    "Media",
    "Memory",
    "Message",
    "Mixture",
    "MlpWeights",
    "Model",
    "MovableExperts",
    "Notation",
    "Offer",
    "Options",
    "Outcome",
    "Output",
    "Placed",
    "Platform",
    "Prompt",
    "PromptChunk",
    "PromptCodec",
    "PromptEncoder",
    "Quantization",
    "Ranks",
    "ReplyFormat",
    "RequestError",
    "Residency",
    "Residual",
    "Result",
    "Rewritable",
    "Rotary",
    "Sampler",
    "SamplingNeeds",
    "SamplingParams",
    "SamplingTable",
    "Scores",
    "Selection",
    "Settings",
    "SettingsError",
    "SparseAttention",
    "SparseAttentionSpec",
    "StartupError",
    "StateSpec",
    "Target",
    "TensorGroup",
    "TensorPart",
    "TensorSpec",
    "TiktokenRules",
    "TokenPlaces",
    "Tool",
    "Update",
    "Vocabulary",
    "Weight",
    "WeightFormat",
    "Weights",
    "WindowLayer",
    "Work",
    "frozen_heap",
    "hookimpl",
]
