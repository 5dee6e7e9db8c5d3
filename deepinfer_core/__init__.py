"""deepinfer: batch inference for large language models."""

from typing import TYPE_CHECKING

from deepinfer_core.api import SamplingParams, vllm_names
from deepinfer_core.distributed.world import torchrun_rank
from deepinfer_core.llm import LLM
from deepinfer_core.start import start_engine

__all__ = ["LLM", "SamplingParams", "start_engine", "torchrun_rank"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if advice := vllm_names.advice(name, vllm_names.IMPORTS):
            raise ImportError(advice)  # An import would hide the text of an AttributeError.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
