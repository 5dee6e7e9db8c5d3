"""A callable for Ray Data's `map_batches`: each actor holds an engine."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from deepinfer_core.api import Output, SamplingParams
from deepinfer_core.llm import LLM

__all__ = ["Generate"]


class Generate:
    """Answers the column `messages` or `prompt`. `settings` are those of `LLM`.

    A row comes back once for each of its outputs, or once with an `error`, in added columns.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        params: SamplingParams | None = None,
        **settings: Any,
    ) -> None:
        self._llm, self._params = LLM(model, **settings), params

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if "messages" in batch:
            results = self._llm.chat(_plain(batch["messages"]), self._params)
        elif "prompt" in batch:
            results = self._llm.generate(_plain(batch["prompt"]), self._params)
        else:
            raise ValueError(f"a data set needs a column prompt or messages, and has {list(batch)}")

        pairs = [
            (row, out) for row, each in enumerate(results) for out in each.outputs or [Output()]
        ]
        rows = [row for row, _ in pairs]
        # No column holds None, from which Arrow could not tell its type.
        return {name: np.asarray(column)[rows] for name, column in batch.items()} | {
            "generated_text": [out.text for _, out in pairs],
            "generated_reasoning": [out.reasoning or "" for _, out in pairs],
            "generated_token_ids": [out.token_ids for _, out in pairs],
            "finish_reason": [out.finish_reason or "" for _, out in pairs],
            "error": [results[row].error or "" for row in rows],
        }


def _plain(value: Any) -> Any:
    """Undo Arrow, which makes arrays of lists, and fills in with None the keys of other rows."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    return value
