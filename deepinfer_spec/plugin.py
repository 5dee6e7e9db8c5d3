"""The hooks. Nothing here imports torch until a drafter is built."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from deepinfer_core.api import (
    Architecture,
    Drafter,
    DrafterContext,
    DrafterSpec,
    Offer,
    Options,
    Settings,
    SettingsError,
    hookimpl,
)

DEFAULT_DRAFTS = 5
MAX_DRAFTS = 32
# Models of one family pad the same vocabulary to different sizes.
VOCABULARY_PADDING = 0.01

Config = Mapping[str, Any]


class SpecOptions(Options):
    method: Literal["dspark", "ngram", "draft_model", "none"] = "dspark"
    """Unless it is named, dspark is used only for a checkpoint with draft stages of its own."""
    model: str | None = Field(None, min_length=1)
    """The Hub name or folder of the small model, or of a separate DSpark checkpoint."""
    max_draft_tokens: int | None = Field(None, ge=1, le=MAX_DRAFTS)
    """The most drafts for one request in one step. Default: 5, or DSpark's block if smaller."""
    schedule: Literal["confidence", "fixed"] = "confidence"
    """confidence verifies the drafts that are worth their time, and fixed verifies all."""

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.method == "draft_model" and self.model is None:
            raise ValueError('method = "draft_model" needs `model`, the small model')
        if self.method == "ngram" and self.model is not None:
            raise ValueError('method = "ngram" uses no `model`')
        return self


@hookimpl
def deepinfer_options() -> type[Options]:
    return SpecOptions


@hookimpl
def deepinfer_drafter(
    settings: Settings,
    architecture: Architecture,
    config: Config,
    read_config: Callable[[str], Config],
) -> Iterator[Offer[DrafterSpec]]:
    options = settings.plugins.options("spec", SpecOptions)
    if options.method == "none":
        return

    def specify() -> DrafterSpec:
        if options.method == "ngram":
            return _ngram(options)
        if options.model is None:
            return _own_stages(options, architecture)
        if options.method == "draft_model":
            size = _vocab_size(options.model, read_config(options.model), config, architecture)
            return _small_model(options, options.model, size, architecture)
        return _qwen3_dspark(options, options.model, read_config(options.model), config)

    unsupported = None
    if options.method == "dspark" and not (options.model or architecture.draft_block_size):
        unsupported = "the model has no draft stages"
        if "method" in options.model_fields_set:
            raise SettingsError(
                f"plugins.spec: {unsupported}; give a DSpark checkpoint as `model`, "
                'or use method = "ngram" or "draft_model"'
            )
    yield Offer(
        options.method, specify, unsupported=unsupported, batch_invariant=True, capturable=True
    )


def _ngram(options: SpecOptions) -> DrafterSpec:
    from deepinfer_spec.ngram import NgramDrafter

    return _spec(options, NgramDrafter)


def _own_stages(options: SpecOptions, architecture: Architecture) -> DrafterSpec:
    from deepinfer_spec.dspark import StagesDrafter

    return _spec(options, StagesDrafter, block_size=architecture.draft_block_size)


def _vocab_size(name: str, config: Config, target_config: Config, target: Architecture) -> int:
    """A multimodal checkpoint has it in its `text_config`, which may leave it to the default."""
    texts = [each.get("text_config") or each for each in (config, target_config)]
    size, target_size = (each.get("vocab_size") if isinstance(each, dict) else 0 for each in texts)
    same_type = config.get("model_type") == target_config.get("model_type")
    if same_type and size is target_size is None:
        return target.vocab_size
    if not (size and isinstance(size, int)):
        raise SettingsError(f"plugins.spec.model: the config.json of {name} gives no vocab_size")
    return size


def _small_model(options: SpecOptions, name: str, size: int, target: Architecture) -> DrafterSpec:
    from deepinfer_spec.small_model import SmallModelDrafter

    if abs(size / target.vocab_size - 1) > VOCABULARY_PADDING:
        raise SettingsError(
            f"plugins.spec.model: {name} has a vocabulary of {size} tokens and the model one of "
            f"{target.vocab_size}; the two must share a tokenizer"
        )
    return _spec(options, SmallModelDrafter, name, size, target.vocab_size)


def _qwen3_dspark(options: SpecOptions, name: str, config: Config, target: Config) -> DrafterSpec:
    from deepinfer_spec.dspark_qwen3 import Qwen3DSparkDrafter
    from deepinfer_spec.dspark_qwen3_config import read_config

    checked = read_config(name, config, target)
    return _spec(options, Qwen3DSparkDrafter, name, checked, block_size=checked.block_size)


def _spec(
    options: SpecOptions, kind: Callable[..., Drafter], *details: Any, block_size: int = MAX_DRAFTS
) -> DrafterSpec:
    count = options.max_draft_tokens or min(DEFAULT_DRAFTS, block_size)
    if count > block_size:
        raise SettingsError(
            f"plugins.spec.max_draft_tokens is {count}, but DSpark's block has {block_size} drafts"
        )

    def build(context: DrafterContext) -> Drafter:
        return kind(context, count, options.schedule == "confidence", *details)

    return DrafterSpec(count, build)
