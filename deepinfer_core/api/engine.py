"""The engine as commands, servers and benchmarks drive it."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

from deepinfer_core.api.model import Architecture
from deepinfer_core.api.params import SamplingParams
from deepinfer_core.api.platform import Platform
from deepinfer_core.api.prompt import Prompt, PromptCodec, PromptEncoder
from deepinfer_core.api.results import Output, Update
from deepinfer_core.api.settings import Settings
from deepinfer_core.api.store import Entries

NewWeights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]
"""A checkpoint's folder or Hub name, or tensors by name."""


class Engine(PromptEncoder, Protocol):
    """One thread at a time may call it, and any number may encode prompts meanwhile."""

    @property
    def settings(self) -> Settings:
        """The settings in force, with every automatic value filled in."""

    @property
    def platform(self) -> Platform: ...

    @property
    def architecture(self) -> Architecture: ...

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do or to report."""

    @property
    def is_sleeping(self) -> bool: ...

    @property
    def has_chat_format(self) -> bool: ...

    @property
    def model_identity(self) -> dict[str, str]:
        """`deepinfer_core.loader.identify_model` for the bytes that this engine has read."""

    @property
    def state_identity(self) -> str:
        """The same in engines that can use each other's entries. It may have to hash weights."""

    @property
    def prompt_encoder(self) -> PromptCodec:
        """What `encode` and `encode_chat` call. It can be pickled, to work in another process."""

    def token_bytes(self, token_id: int) -> bytes:
        """Return what a token spells, which need not be whole characters."""

    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        stream: bool = False,
        resume: Sequence[Output] = (),
        entries: Entries | None = None,
        owner: str | None = None,
    ) -> int:
        """Queue a request and return its id, or raise `RequestError`.

        `resume` holds the tokens and log-probabilities that the same request has made elsewhere.
        They are part of the result, and are not streamed again. `entries` only save work.
        The engine is shared fairly among owners, and a request without one is its own if it has
        more than 64 outputs. Smaller ones then start in their order.
        """

    def export_state(self, prompt: Prompt, outputs: Sequence[Output] = ()) -> Callable[[], Entries]:
        """Start to copy what the prefix cache holds of a prompt and of its outputs.

        Any thread may call the result, which waits for the copy.
        """

    def export_media(self, prompt: Prompt) -> Callable[[], Entries]:
        """Likewise, for the vectors of a prompt's images, which this computes."""

    def step(self) -> list[Update]:
        """Run one step. Each submitted request gets exactly one update with a result."""

    def abort(self, request_id: int) -> None:
        """End a request, if it is still open. The next step reports what it had produced."""

    def reset_prefix_cache(self) -> None:
        """Forget the prefixes on the device, but not a store's. Open requests are recomputed."""

    def update_weights(self, source: NewWeights, *, final: bool = True) -> None:
        """Write new weights, and forget all state of the old. See `LLM.update_weights`."""

    def sleep(self, level: int = 1) -> None:
        """Free the device's memory. Open requests wait, and are recomputed after `wake_up`."""

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Take back the memory of the `weights`, of the `kv_cache`, or by default of both."""

    def check_ready(self) -> None:
        """Raise `RuntimeError` if it is closed or asleep, or its weights are incomplete.

        `submit` then raises the same, and so does `step` while a request is open.
        """

    def check_health(self) -> None:
        """Raise `EngineDeadError` if a rank has died or hung, in a step or while idle.

        Any thread may call it, and it does not wait. `submit` and `step` then raise the same.
        """

    def stats(self) -> dict[str, int]: ...

    def close(self) -> None:
        """Give back the memory and end any helper processes."""
