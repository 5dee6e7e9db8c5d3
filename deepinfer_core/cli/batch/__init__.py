"""`deepinfer batch`: a file of requests in, a file of results out."""

from deepinfer_core.cli.batch.command import batch

__all__ = ["batch"]
