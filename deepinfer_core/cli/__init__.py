"""The `deepinfer` command. Nothing here imports torch until a command needs the engine."""

from deepinfer_core.cli.app import main

__all__ = ["main"]
