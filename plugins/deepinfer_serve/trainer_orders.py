"""A trainer's orders, in the engine's process. They take effect in turn, between two steps."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from deepinfer_core.api import Engine, EngineDeadError
from deepinfer_serve import wire

logger = logging.getLogger("deepinfer")

# These wait for the end of every request that has not allowed the weights to change.
_NEED_QUIET = ("pause", "update_weights", "sleep")


class TrainerOrders:
    def __init__(self, engine: Engine) -> None:
        self.paused = False
        self.unready: str | None = None
        """Why the engine cannot generate, if it sleeps or its weights are incomplete."""
        self.queue: deque[tuple[int, wire.Train]] = deque()
        self._engine = engine

    @property
    def holds_new_requests(self) -> bool:
        return self.paused or bool(self.queue)

    @property
    def holds_steps(self) -> bool:
        return self.paused or self.unready is not None

    def follow(self, *, quiet: bool) -> Iterator[tuple[int, wire.Event]]:
        """Carry out those that are due, and yield their answers."""
        while self.queue and (quiet or self.queue[0][1].action not in _NEED_QUIET):
            number, order = self.queue.popleft()
            yield number, self._answer(order)

    def report(self) -> wire.Counters:
        sleeps = self._engine.is_sleeping
        return wire.Counters({"is_paused": int(self.paused), "is_sleeping": int(sleeps)})

    def _answer(self, order: wire.Train) -> wire.Event:
        try:
            self._carry_out(order)
        except EngineDeadError:
            raise
        except (ValueError, RuntimeError) as error:
            return wire.Refused(str(error), 400 if isinstance(error, ValueError) else 409)
        except Exception as error:
            logger.exception("%s failed", order.action)
            return wire.Refused(f"{order.action} failed: {type(error).__name__}", 500)
        finally:
            self._note_readiness()
        return self.report()

    def _carry_out(self, order: wire.Train) -> None:
        engine = self._engine
        match order.action:
            case "pause":
                self.paused = True
            case "resume":
                engine.check_ready()
                self.paused = False
            case "update_weights" if order.folder is not None:
                if not Path(order.folder).is_dir():  # A name would be fetched from the Hub.
                    raise ValueError(f"{order.folder} is not a folder on the server's machine")
                engine.update_weights(order.folder)
            case "update_weights":
                engine.update_weights(_unpack(order.tensors or b""), final=order.final)
            case "sleep":
                engine.sleep(order.level)
            case "wake_up":
                engine.wake_up(order.tags)
            case "reset_prefix_cache":
                engine.reset_prefix_cache()

    def _note_readiness(self) -> None:
        try:
            self._engine.check_ready()
            self.unready = None
        except RuntimeError as error:
            self.unready = str(error)


def _unpack(data: bytes) -> Iterator[tuple[str, Any]]:
    """It is lazy, so that a part that cannot be read fails the update that it belongs to."""
    import safetensors.torch

    try:
        yield from safetensors.torch.load(data).items()
    except (safetensors.SafetensorError, KeyError) as error:
        raise ValueError(f"the body is not a safetensors file: {error}") from None
