"""Finds a checkpoint, on disk or on the Hub, and reads its tensors."""

from deepinfer_core.loader.files import cache_folder
from deepinfer_core.loader.identity import identify_model

__all__ = ["cache_folder", "identify_model"]
