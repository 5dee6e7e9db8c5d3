"""What config.json says, checked before anything is built from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    Field,
    NonNegativeInt,
    PositiveFloat,
    ValidationError,
    model_validator,
)

from deepinfer_core.api import StartupError
from deepinfer_core.layers import MAX_EXPERTS, MAX_LAYERS, Size

TILE = 32
"""The side of the square of FP8 weights that share a scale, and the run of FP4 ones that do."""

Width = Annotated[int, Field(gt=0, le=1 << 24, multiple_of=TILE)]


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


class Quantization(BaseModel, frozen=True, allow_inf_nan=False):
    quant_method: Literal["fp8"]
    activation_scheme: Literal["dynamic"] = "dynamic"
    weight_block_size: tuple[Literal[32], Literal[32]]
    scale_fmt: Literal["ue8m0"] = "ue8m0"
    expert_dtype: Literal["fp4", "fp8"] = "fp8"


class Yarn(BaseModel, frozen=True, allow_inf_nan=False):
    rope_type: Literal["yarn"] = Field(validation_alias=AliasChoices("rope_type", "type"))
    factor: PositiveFloat
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    original_max_position_embeddings: Size


class TextConfig(BaseModel, frozen=True, allow_inf_nan=False):
    vocab_size: Size
    hidden_size: Width
    num_hidden_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    max_position_embeddings: Size
    rms_norm_eps: PositiveFloat
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    tie_word_embeddings: Literal[False] = False

    hc_mult: Size
    hc_sinkhorn_iters: Size
    hc_eps: PositiveFloat

    num_attention_heads: Size
    num_key_value_heads: Literal[1] = 1
    head_dim: Width
    qk_rope_head_dim: Annotated[int, Field(gt=0, multiple_of=2)]
    q_lora_rank: Width
    o_lora_rank: Width
    o_groups: Size
    sliding_window: Size
    rope_theta: Annotated[float, Field(gt=1)]
    compress_rope_theta: Annotated[float, Field(gt=1)]
    rope_scaling: Yarn | None = None

    compress_ratios: tuple[NonNegativeInt, ...]
    """For each layer, and then for each draft stage. 0: the layer has only its window."""
    kv_source_layer_ids: tuple[NonNegativeInt, ...]
    index_source_layer_ids: tuple[NonNegativeInt, ...]
    index_n_heads: Size
    index_head_dim: Width
    index_topk: Size
    candidate_source_layer_id: int = -1
    candidate_topk_blocks: NonNegativeInt = 0
    candidate_block_size: NonNegativeInt = 0

    moe_intermediate_size: Width
    n_routed_experts: Annotated[int, Field(gt=0, le=MAX_EXPERTS)]
    num_experts_per_tok: Size
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: Literal[True] = True
    routed_scaling_factor: PositiveFloat
    swiglu_limit: Annotated[float, Field(ge=0)] = 0

    engram_layer_ids: tuple[NonNegativeInt, ...] = ()
    engram_num_embeddings: tuple[Annotated[int, Field(gt=0, le=2**48)], ...] = ()
    engram_max_ngram_size: Annotated[int, Field(le=64)] = 0
    engram_vocab_size: Annotated[int, Field(le=2**40)] = 0
    engram_n_heads: Annotated[int, Field(le=256)] = 0
    engram_head_dim: Annotated[int, Field(multiple_of=TILE)] = 0
    engram_pad_token_id: NonNegativeInt = 0
    engram_compressed_vocab_size: int = 0

    num_nextn_predict_layers: Annotated[int, Field(ge=0, le=MAX_LAYERS)] = 0
    dspark_block_size: int = 0
    dspark_noise_token_id: NonNegativeInt = 0
    dspark_target_layer_ids: tuple[NonNegativeInt, ...] = ()
    dspark_markov_rank: int = 0
    dspark_n_routed_experts: Annotated[int, Field(le=MAX_EXPERTS)] = 0
    dspark_num_experts_per_tok: int = 0

    @property
    def first_decoder_layer(self) -> int:
        """The last layer to write global entries. From there on only the windows look back."""
        return max(self.kv_source_layer_ids, default=0)

    @property
    def engram_columns(self) -> int:
        return (self.engram_max_ngram_size - 1) * self.engram_n_heads

    def ratio(self, layer: int) -> int:
        """Draft stages count on from the last layer."""
        return self.compress_ratios[layer] if layer < self.num_hidden_layers else 0

    def kv_source(self, layer: int) -> int | None:
        """Return the layer whose global entries and index keys this one reads."""
        return max((source for source in self.kv_source_layer_ids if source <= layer), default=None)

    def experts(self, layer: int) -> tuple[int, int]:
        """Return how many routed experts a layer has, and how many of them a token takes."""
        if layer < self.num_hidden_layers:
            return self.n_routed_experts, self.num_experts_per_tok
        return self.dspark_n_routed_experts, self.dspark_num_experts_per_tok

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        layers = self.num_hidden_layers
        for key, value in self:
            if key.endswith("_layer_ids"):
                _require(max(value, default=0) < layers, f"{key} must be below {layers}")
                _require(len(set(value)) == len(value), f"{key} names a layer twice")
            if key.endswith("_token_id"):
                _require(value < self.vocab_size, f"{key} must be below vocab_size")
        _require(self.num_attention_heads % self.o_groups == 0, "o_groups must divide the heads")
        _require(
            self.qk_rope_head_dim <= min(self.head_dim, self.index_head_dim),
            "qk_rope_head_dim exceeds head_dim or index_head_dim",
        )
        _require(
            self.num_experts_per_tok <= self.n_routed_experts,
            "num_experts_per_tok exceeds n_routed_experts",
        )
        return self

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        layers, ratios = self.num_hidden_layers, self.compress_ratios
        _require(len(ratios) >= layers, f"compress_ratios needs an entry for all {layers} layers")
        _require(not any(ratios[layers:]), "compress_ratios must be 0 for the draft stages")
        indexers = set(self.index_source_layer_ids)
        _require(
            indexers >= set(self.kv_source_layer_ids),
            "index_source_layer_ids must include kv_source_layer_ids",
        )
        for layer, ratio in enumerate(ratios[:layers]):
            source = self.kv_source(layer)
            _require(ratio or layer not in indexers, f"compress_ratios is 0 for indexer {layer}")
            _require(
                not ratio or (source is not None and ratios[source] == ratio),
                f"layer {layer} has ratio {ratio}, unlike its source in kv_source_layer_ids",
            )
        if (picker := self.candidate_source_layer_id) >= 0:
            # A block's number means the same tokens only at the same ratio.
            _require(
                picker in indexers and set(ratios[picker:]) <= {0, ratios[picker]},
                "candidate_source_layer_id must be an indexer with the ratio of all later ones",
            )
            self._require_positive("candidate_topk_blocks", "candidate_block_size")
        return self

    @model_validator(mode="after")
    def _check_optional_parts(self) -> Self:
        _require(
            len(self.engram_layer_ids) == len(self.engram_num_embeddings),
            "engram_num_embeddings needs one entry for each of engram_layer_ids",
        )
        if self.engram_layer_ids:
            _require(self.engram_max_ngram_size > 1, "engram_max_ngram_size must be 2 or more")
            self._require_positive("engram_vocab_size", "engram_compressed_vocab_size")
            self._require_positive("engram_n_heads", "engram_head_dim")
        if self.num_nextn_predict_layers:
            _require(self.dspark_target_layer_ids, "dspark_target_layer_ids is missing")
            self._require_positive("dspark_block_size", "dspark_markov_rank")
            _require(
                0 < self.dspark_num_experts_per_tok <= self.dspark_n_routed_experts,
                "dspark_num_experts_per_tok must be from 1 to dspark_n_routed_experts",
            )
        return self

    def _require_positive(self, *keys: str) -> None:
        for key in keys:
            _require(getattr(self, key) > 0, f"{key} must be given, and positive")


class VisionConfig(BaseModel, frozen=True, allow_inf_nan=False):
    num_hidden_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    hidden_size: Size
    num_attention_heads: Size
    intermediate_size: Size
    patch_size: Size
    rope_theta: PositiveFloat
    downsample_ratio: Size
    max_image_tokens: Annotated[int, Field(ge=4)]
    min_pixels: NonNegativeInt
    max_wh_ratio: None = None

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        _require(
            self.hidden_size % (4 * self.num_attention_heads) == 0,
            "hidden_size must be a multiple of 4 * num_attention_heads",
        )
        return self


class Config(BaseModel, frozen=True, allow_inf_nan=False):
    text: TextConfig = Field(validation_alias="text_config")
    vision: VisionConfig | None = Field(None, validation_alias="vision_config")
    quantization: Quantization = Field(validation_alias="quantization_config")


def read_config(raw: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(_without_nulls(raw))
    except ValidationError as error:
        problems = "; ".join(_describe(problem) for problem in error.errors()[:3])
        raise StartupError(f"config.json: {problems}") from None


def _without_nulls(raw: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_nulls(value) if isinstance(value, Mapping) else value
        for key, value in raw.items()
        if value is not None
    }


def _describe(problem: Mapping[str, Any]) -> str:
    path, value = ".".join(map(str, problem["loc"])), problem["input"]
    message = problem["msg"].removeprefix("Value error, ")
    if isinstance(value, Mapping):
        return f"{path}: {message}"
    return f"{path} = {value!r} is not supported: {message}"
