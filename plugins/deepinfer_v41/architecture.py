"""DeepSeek-V4.1 as its config describes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from deepinfer_core.api import ChatFormat, Quantization, Settings, SettingsError, TensorGroup
from deepinfer_core.layers import LayeredArchitecture
from deepinfer_v41.chat import DeepseekChat
from deepinfer_v41.config import read_config
from deepinfer_v41.model import Transformer
from deepinfer_v41.release import quantizes_attention_output
from deepinfer_v41.settings import V41Settings


class DeepseekV41(LayeredArchitecture):
    native_dtype = "bfloat16"

    def __init__(self, config: Mapping[str, Any], settings: Settings) -> None:
        self.config, self.settings = read_config(config), V41Settings.of(settings)
        super().__init__(partial(Transformer, self.config, self.settings))
        text = self.config.text
        self.draft_block_size = text.dspark_block_size if text.num_nextn_predict_layers else 0

    def quantize(self, find: Callable[[], Quantization]) -> None:
        """The format of each matrix is part of this model, and `read_config` has checked it."""

    def split(self, group: TensorGroup) -> None:
        raise SettingsError(
            "tensor_parallel_size must be 1 for DeepSeek-V4.1, whose heads all read one cache and"
            " whose weights are nearly all experts; data_parallel_size spreads those"
        )

    def ignores(self, tensor: str) -> bool:
        """A config may leave out the draft stages or the vision encoder."""
        if tensor.startswith("mtp."):
            return not self.draft_block_size
        for_images = tensor.startswith(("vision.", "aligner.", "image_")) or "bias_vl" in tensor
        return for_images and not self.config.vision

    def implied_settings(self, shard_hash: Callable[[str], str | None]) -> Mapping[str, Any]:
        key = "quantize_attention_output"
        if key in self.settings.model_fields_set or self.settings.dtype == "float32":
            return {}
        return {key: quantizes_attention_output(self.config.text, shard_hash)}

    def chat_format(self, folder: Path) -> ChatFormat | None:
        tokenizer = folder / "tokenizer.json"
        return DeepseekChat(tokenizer, self.config.vision) if tokenizer.exists() else None
