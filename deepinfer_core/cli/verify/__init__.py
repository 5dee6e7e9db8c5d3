"""`deepinfer verify`: drawn settings and traffic must give the bits of the plainest run."""

from deepinfer_core.cli.verify.command import verify

__all__ = ["verify"]
