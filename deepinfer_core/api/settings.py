"""The engine's settings: the keys of deepinfer.toml, the arguments of `LLM`, and the flags."""

from __future__ import annotations

import os
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, NonNegativeInt, ValidationError
from pydantic_core import from_json

from deepinfer_core.api.errors import SettingsError
from deepinfer_core.api.record import Options, explain

DEFAULT_EPLB_INTERVAL = 1000
MAX_RANKS = 1024

Location = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
]
JsonSetting = Annotated[
    dict[str, JsonValue],
    BeforeValidator(lambda value: from_json(value) if isinstance(value, str) else value),
]

LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]

OptionsT = TypeVar("OptionsT", bound=Options)


class PluginSettings(Options):
    """The `[plugins]` table. Every key but `enabled` is the table of the plugin of that name."""

    model_config = ConfigDict(extra="allow")

    enabled: tuple[str, ...] | None = None
    """The plugins to load. Omitted: all that are installed."""

    @property
    def tables(self) -> dict[str, Any]:
        return self.model_extra or {}

    def options(self, plugin: str, schema: type[OptionsT]) -> OptionsT:
        """Return a plugin's table, checked against its schema."""
        try:
            return schema.model_validate(self.tables.get(plugin, {}))
        except ValidationError as error:
            raise SettingsError(explain(error, under=f"plugins.{plugin}")) from None


class BackendNames(Options):
    """The `[backends]` table. Where a name is omitted, the best offer is taken."""

    attention: str | None = None
    gemm: str | None = None
    dispatch: str | None = None
    layer_ops: str | None = None
    sampler: str | None = None


class Settings(Options):
    """The core's settings. A plugin adds its own in a subclass: see `deepinfer_settings`."""

    # Which other keys exist depends on the plugins, so they are checked once those are known.
    model_config = ConfigDict(extra="allow")

    model: str = Field("", min_length=1)  # A plugin declares the default.
    """A Hugging Face Hub name or a folder. If it is an adapter, its base is loaded too."""
    revision: str | None = Field(None, min_length=1)
    """The branch, tag or commit of a model on the Hub. Default: main."""
    adapter: Location | None = None
    """A PEFT LoRA folder or Hub name, which is merged into the model's weights."""
    tokenizer: Location | None = None
    """The Hub name or folder of a tokenizer to use in place of the model's."""
    chat_template: Location | None = None
    """A Jinja chat template, or its file, to use in place of the model's template or its built-in
    chat format."""
    hf_overrides: JsonSetting | None = None
    """Values that replace those of the model's config.json, as a JSON object."""
    accelerator: str = "auto"
    """auto, cpu, nvidia, ascend, or the name of another plugin's platform."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type of weights and activations: auto, bfloat16 or float32. float32 also dequantises the
    weights."""
    quantization: str | None = Field(None, min_length=1)
    """fp8 quantises the weights as they are loaded. Default: as they are stored."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """fp8 stores the KV cache in one byte a value, which changes outputs. auto follows dtype."""
    batch_invariant: bool | None = None
    """Give a request the same bits however it is batched, cached or speculated. Default: on for
    most models on Hopper."""
    logprobs_mode: LogprobsMode = "raw_logprobs"
    """What outputs report: raw_logprobs, processed_logprobs, raw_logits or processed_logits.
    Processed values follow penalties, constraints, temperature and truncation."""
    async_scheduling: bool = True
    """Prepare the next step while the device runs this one."""
    enable_prefix_caching: bool = True
    """Reuse the KV cache of a prompt's prefix that was computed before."""
    max_model_len: int | None = Field(None, ge=2)
    """The most tokens in a prompt and its output together. Default: all that the model and the KV
    cache allow."""
    max_num_seqs: int | None = Field(None, gt=0, le=1 << 40)
    """The most sequences that run at once. Default: by platform and memory."""
    max_num_batched_tokens: int | None = Field(None, gt=0, le=1 << 40)
    """The most tokens in one step. A longer prompt is prefilled in chunks. Default: by platform."""
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1)
    """The share of an accelerator's memory that the engine may fill."""
    kv_cache_tokens: int | None = Field(None, gt=0, le=1 << 40)
    """The size of the KV cache, rounded up to whole pages. It overrides gpu_memory_utilization.
    Default: from free memory."""
    resident_experts_gb: float | None = Field(None, ge=0, le=1e9)
    """The most device memory for routed experts. The rest stay on the host, or on the CPU in the
    checkpoint's files. Default: all that fit."""
    enforce_eager: bool = False
    """Never capture CUDA graphs, or another platform's graphs."""
    self_check: bool = True
    """At start-up, compare any backend that has never been run on this chip with the reference."""
    load_format: Literal["safetensors", "dummy"] = "safetensors"
    """safetensors, or dummy, which makes random weights and needs only config.json."""
    data_parallel_size: int = Field(1, ge=1, le=MAX_RANKS)
    """The number of ranks, or groups of ranks, that each run their own requests. Experts are spread
    over all ranks."""
    tensor_parallel_size: int = Field(1, ge=1, le=MAX_RANKS)
    """The number of ranks in a group that shards every weight."""
    context_parallel_size: int = Field(1, ge=1, le=MAX_RANKS)
    """The number of ranks in a group that splits the prefill of a long prompt."""
    num_redundant_experts: NonNegativeInt = 0
    """The spare slots in each layer, over all ranks, for copies of busy experts."""
    eplb_interval: NonNegativeInt | None = None
    """The steps between rebalancings of experts, or 0 for never. Default: 1000 with redundant
    experts, and otherwise 0."""
    eplb_min_gain: float = Field(0.05, ge=0, le=1)
    """A layer's experts move only if that would cut its busiest rank's load by this share."""
    rank_timeout: float = Field(600, ge=1, le=1e6)
    """The seconds that a step may take before a rank counts as hung."""
    plugins: PluginSettings = PluginSettings()
    backends: BackendNames = BackendNames()

    @property
    def rebalancing_interval(self) -> int:
        """`eplb_interval`, or its default."""
        default = DEFAULT_EPLB_INTERVAL if self.num_redundant_experts else 0
        return default if self.eplb_interval is None else self.eplb_interval

    @property
    def declared(self) -> dict[str, Any]:
        """The settings that plugins have declared, by their keys."""
        return self.model_dump(mode="json", exclude=set(Settings.model_fields))

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Return the same settings as this class, with its defaults for those not given."""
        if isinstance(settings, cls):
            return settings
        try:
            return cls.model_validate(settings.model_dump(exclude_unset=True))
        except ValidationError as error:
            raise SettingsError(explain(error)) from None
