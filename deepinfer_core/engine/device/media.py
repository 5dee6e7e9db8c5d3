"""Puts the vectors of images and the like into the prompt chunks that cover them."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from deepinfer_core.api import Batch, Media, Model, Platform
from deepinfer_core.engine.device.upload import upload
from deepinfer_core.engine.sequence import SchedulerOutput


class MediaVectors:
    def __init__(self, model: Model, platform: Platform) -> None:
        self._model, self._platform = model, platform
        # What the last step used: a chunk that ended inside a span goes on in the next.
        self._encoded: dict[bytes, Tensor] = {}

    def clear(self) -> None:
        self._encoded = {}

    def encode(self, media: Media) -> Tensor:
        if media.vectors is None:
            return self._model.encode_media(media)
        return self._platform.upload(media.vectors)

    def add(self, batch: Batch, scheduled: SchedulerOutput) -> Batch:
        earlier, self._encoded = self._encoded, {}
        tokens: list[int] = []
        vectors = []
        offset = batch.num_decode_tokens
        for sequence, chunk, *_ in scheduled.prefills:
            for media in sequence.media:
                first = max(media.start, chunk.start)
                end = min(media.start + media.length, chunk.start + chunk.length)
                if first >= end:
                    continue
                if media.digest not in earlier:
                    earlier[media.digest] = self.encode(media)
                self._encoded[media.digest] = span = earlier[media.digest]
                vectors.append(span[first - media.start : end - media.start])
                tokens += range(offset + first - chunk.start, offset + end - chunk.start)
            offset += chunk.length
        if not tokens:
            return batch
        media_tokens = upload(self._platform, tokens)
        return replace(batch, media_tokens=media_tokens, media_vectors=torch.cat(vectors))
