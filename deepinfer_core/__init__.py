"""deepinfer: batch inference for large language models."""

from deepinfer_core.api import SamplingParams
from deepinfer_core.distributed.world import torchrun_rank
from deepinfer_core.llm import LLM
from deepinfer_core.start import start_engine

__all__ = ["LLM", "SamplingParams", "start_engine", "torchrun_rank"]
