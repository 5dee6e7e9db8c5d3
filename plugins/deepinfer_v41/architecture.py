"""DeepSeek-V4.1 as its config describes it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deepinfer_core.api import (
    Architecture,
    BuildContext,
    ChatFormat,
    Cost,
    Model,
    Settings,
    TensorSpec,
    Work,
)
from deepinfer_v41.chat import DeepseekChat
from deepinfer_v41.config import read_config
from deepinfer_v41.cost import count_cost
from deepinfer_v41.engram import primes
from deepinfer_v41.model import Transformer
from deepinfer_v41.replay import Replay
from deepinfer_v41.settings import V41Settings
from deepinfer_v41.tensors import manifest


class DeepseekV41(Architecture):
    native_dtype = "bfloat16"

    def __init__(self, config: Mapping[str, Any], settings: Settings) -> None:
        self.config = read_config(config)
        text = self.config.text
        # What these two refuse is better said before the download than after it.
        primes(text)
        self._replay = Replay(text, V41Settings.of(settings), rollback=0)

        self.vocab_size = text.vocab_size
        self.max_positions = text.max_position_embeddings
        self.draft_block_size = text.dspark_block_size if text.num_nextn_predict_layers else 0
        features = {
            "sparse_attention": True,
            "block_diagonal": True,
            "hyper_connections": True,
            "experts": True,
            "biased_routing": True,
            "swiglu_limit": text.swiglu_limit > 0,
            "engram": bool(text.engram_layer_ids),
            "quantized_weights": settings.dtype != "float32",
        }
        self.features = frozenset(name for name, needed in features.items() if needed)

    def tensors(self) -> Mapping[str, TensorSpec]:
        return manifest(self.config)

    def build(self, context: BuildContext) -> Model:
        return Transformer(self.config, context)

    def cost(self, work: Work) -> Cost:
        return count_cost(self._replay, self.tensors(), work)

    def chat_format(self, folder: Path) -> ChatFormat | None:
        tokenizer = folder / "tokenizer.json"
        return DeepseekChat(tokenizer, self.config.vision) if tokenizer.exists() else None
