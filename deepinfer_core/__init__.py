"""deepinfer: batch inference for large language models."""

from deepinfer_core.api import SamplingParams
from deepinfer_core.llm import LLM

__all__ = ["LLM", "SamplingParams"]
