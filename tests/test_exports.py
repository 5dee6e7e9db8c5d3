"""A name that is exported must work in every later release, so each is added here on purpose."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

EXPORTS = {
    "deepinfer_core": "LLM SamplingParams start_engine torchrun_rank",
    "deepinfer_core.api": """
        Architecture AttentionBackend Backends Batch BoundedReplay Budgets BuildContext
        CacheStore ChatFormat Command Constraint ConstraintEngine Cost DenseAttention
        DenseAttentionSpec Dispatch DraftPolicy DraftStages Drafter DrafterContext DrafterSpec
        Drafting Drafts Draws Engine EngineDeadError Engram EngramSpec Entries Experts Gemm
        GlobalCache Hidden
        HyperConnection HyperConnectionSpec Layer LayerOps Matcher Media Memory Message Mixture
        MlpWeights Model MovableExperts Offer Options Outcome Output Placed Platform Prompt
        PromptChunk Ranks ReplyFormat RequestError Residual Result Rotary Sampler
        SamplingNeeds SamplingParams SamplingTable Scores Selection Settings SettingsError
        SparseAttention SparseAttentionSpec StartupError StateSpec Target TensorGroup TensorPart
        TensorSpec TokenPlaces Update
        Vocabulary Weight Weights WindowLayer Work frozen_heap hookimpl
        KnownModel MatrixKind Quantization Rewritable WeightFormat
        GroupedRouting LatentAttention LatentAttentionSpec LatentLayer
        ExpertOffload Footprint HostLink Residency
        DeltaInputs DeltaLayer DeltaRule DeltaRuleSpec
        Activation Channels DENSE_FEATURES GELU SWIGLU
        Call Notation PromptCodec PromptEncoder TiktokenRules Tool
    """,
    "deepinfer_core.api.grammar": "Answer Fields Grammar JsonObject OneOf Prose Repeated",
    "deepinfer_core.api.messages": "names_in_content standard_message without_labels",
    "deepinfer_core.api.openai": """
        CHAT COMPLETIONS MAX_LOGPROBS Request RequestParser Responder TextOffsets
    """,
    "deepinfer_core.layers": """
        Activation Batch GELU Settings StartupError
        GatedDeltaNet GatedSelfAttention LinearAttention
        Attention CausalLM Decoder DecoderConfig DecoderLayer Embedding ExpertCount ExpertMatrices
        LMHead LayeredArchitecture Linear MAX_EXPERTS MAX_LAYERS MLP Matrix MoE MoEConfig Module
        Operation Parameter Plain RMSNorm ResidualStream RopeParameters RotaryEmbedding
        RoutedExperts RoutingRecorder SelfAttention Size StackedMatrices UnfusedMLP expert_matrices
        gated_mlp BiasedStack LayerCount gelu
        GatedExpert GroupedMoE GroupedRouting LatentAttentionSpec LatentSelfAttention MLA
        shared_expert
    """,
    "deepinfer_core.loader": "cache_folder identify_model",
    "deepinfer_core.ray_data": "Generate",
    "deepinfer_core.reference": """
        ATTENTION_FEATURES GEMM_FEATURES
        AllToAllDispatch LocalDispatch ReferenceAttention ReferenceGemm ReferenceLayerOps
        ReferenceSampler Rounds dequantize expect_random_reads host_memory softplus weight_values
    """,
    "deepinfer_core.testing": """
        DeltaRuleSuite
        DenseAttentionSuite GemmSuite LayerOpsSuite QuantizedSuite ResidualSuite SamplerSuite
        GroupedRoutingSuite LatentAttentionSuite
        ActivationsSuite AttentionVariantsSuite
        PackedSuite SparseAttentionSuite
    """,
}
# Helpers for error messages, and EPLB's planner. Plugins are released apart from the core, so these
# cannot move either.
ALSO_USED = {
    "deepinfer_core.distributed.placement": "rank_loads rebalance_experts",
    "deepinfer_core.api.errors": "nearest",
    "deepinfer_core.api.record": "explain",
}
ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", EXPORTS)
def test_a_module_exports_just_these_names(name):
    module = import_module(name)
    assert sorted(module.__all__) == sorted(EXPORTS[name].split())
    assert all(hasattr(module, each) for each in module.__all__)


def test_plugins_import_no_other_name():
    folders = {*ROOT.glob("deepinfer_*"), *ROOT.glob("plugins/*")} - {ROOT / "deepinfer_core"}
    imported = {
        f"{node.module}.{alias.name}"
        for folder in folders
        for path in folder.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("deepinfer_core")
        for alias in node.names
    }
    tables = (EXPORTS | ALSO_USED).items()
    public = {f"{module}.{name}" for module, names in tables for name in names.split()}
    assert "deepinfer_core.api.hookimpl" in imported
    assert not imported - public - EXPORTS.keys()


def test_the_cores_code_names_no_model_family():
    """Comments may say where a thing comes from. `llama3` is the name of a type of RoPE."""
    families = "deepseek|gemma|glm|gpt.?oss|granite|kimi|llama(?!3)|mi[sx]tral|qwen"
    named = re.compile(families, re.IGNORECASE)
    for path in (Path(__file__).parents[1] / "deepinfer_core").rglob("*.py"):
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = ""
        assert not named.findall(ast.unparse(tree)), path
