"""Which of a prompt's tokens each layer has to run.

Past the last layer that writes global entries, a token reaches later ones only through the windows:
`window - 1` positions in each layer. So those layers, the decoder, can begin late in a long prompt.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from deepinfer_core.api import Batch, BoundedReplay, Platform, PromptChunk, SettingsError
from deepinfer_v41.config import TextConfig
from deepinfer_v41.settings import V41Settings


@dataclass(frozen=True)
class Replay:
    text: TextConfig
    settings: V41Settings
    rollback: int

    def __post_init__(self) -> None:
        window, kept = self.text.sliding_window, self.settings.swa_replay_tokens
        if self.settings.swa_replay == "bounded" and kept < window + self.rollback:
            raise SettingsError(
                f"swa_replay_tokens is {kept}, and must be at least the window ({window})"
                f" plus the room to roll back ({self.rollback})"
            )

    @property
    def bounded(self) -> BoundedReplay | None:
        """The decoder's suffix needs the encoder's outputs, which no cache holds."""
        if self.settings.swa_replay != "bounded":
            return None
        return BoundedReplay(suffix=self.settings.swa_replay_tokens, lead=self.text.sliding_window)

    def floor(self, layer: int, chunk: PromptChunk) -> int:
        """Return the first position that a layer runs, and that its window holds.

        It is 0 if the chunk lies too far past it to notice.
        """
        floor = max(chunk.floor, self._first_needed(layer, chunk))
        return floor if floor > chunk.start - self.text.sliding_window else 0

    def same_layers(self, chunk: PromptChunk) -> int:
        """Return how many of a chunk's first tokens all skip the decoder, or all run it."""
        if self.settings.swa_replay == "off":
            return chunk.length
        skipped = self._first_needed(self.text.first_decoder_layer, chunk) - chunk.start
        return max(0, min(skipped, chunk.length))

    def _first_needed(self, layer: int, chunk: PromptChunk) -> int:
        text, mode = self.text, self.settings.swa_replay
        if mode == "off" or layer < text.first_decoder_layer or not chunk.horizon:
            return 0
        if mode == "bounded":
            return chunk.prompt_length - self.settings.swa_replay_tokens
        # The last layer needs a whole window behind any point that the sequence may go on from. A
        # layer's first `window - 1` outputs lack part of theirs, so the next layer begins after.
        later_layers = text.num_hidden_layers - 1 - layer
        last_window = text.sliding_window + self.rollback
        return chunk.horizon - last_window - later_layers * (text.sliding_window - 1)


def raise_floors(batch: Batch, floors: Sequence[int], platform: Platform) -> tuple[Batch, Tensor]:
    """Return a batch without the prompt tokens below their chunk's floor, and the tokens kept.

    Each chunk then carries its floor. One that has no token left is dropped.
    """
    tokens, sequences = [torch.arange(batch.num_decode_tokens)], list(range(batch.num_decodes))
    chunks, end = [], batch.num_decode_tokens
    for index, (chunk, floor) in enumerate(zip(batch.chunks, floors, strict=True)):
        end += chunk.length
        start = max(chunk.start, floor)
        if (length := chunk.start + chunk.length - start) > 0:
            chunks.append(replace(chunk, start=start, length=length, floor=floor))
            tokens.append(torch.arange(end - length, end))
            sequences.append(batch.num_decodes + index)
    starts = accumulate((chunk.length for chunk in chunks), initial=batch.num_decode_tokens)

    packed = platform.upload(torch.cat([torch.tensor([*sequences, *starts]), *tokens]))
    kept_sequences, chunk_starts, kept = packed.tensor_split(
        [len(sequences), len(sequences) + len(chunks) + 1]
    )
    narrowed = replace(
        batch,
        token_ids=batch.token_ids[kept],
        positions=batch.positions[kept],
        token_rows=batch.token_rows[kept],
        slots=batch.slots[kept],
        rows=batch.rows[kept_sequences],
        query_starts=torch.cat([batch.query_starts[: batch.num_decodes], chunk_starts]),
        seq_lens=batch.seq_lens[kept_sequences],
        chunks=tuple(chunks),
        outputs=None if batch.outputs is None else torch.searchsorted(kept, batch.outputs),
        media_tokens=None,
        media_vectors=None,
    )
    return narrowed, kept
