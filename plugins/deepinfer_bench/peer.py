"""transformers' batched `generate`, given the same work as the engine."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from deepinfer_bench.workloads import Job
from deepinfer_core.api import Engine

PADDING = 0


class Transformers:
    """Runs on the engine's device, in its dtype and with the same threads."""

    name = f"transformers {transformers.__version__}"

    def __init__(self, engine: Engine) -> None:
        self._platform = engine.platform
        settings = engine.settings
        loader: Any = transformers.AutoModelForCausalLM
        source = {"revision": settings.revision or "main", "trust_remote_code": False}
        dtype = getattr(torch, settings.dtype)
        if settings.load_format == "dummy":
            config = transformers.AutoConfig.from_pretrained(settings.model, **source)
            with self._platform.device:
                model = loader.from_config(config, dtype=dtype, trust_remote_code=False)
        else:
            model = loader.from_pretrained(
                settings.model, use_safetensors=True, dtype=dtype, **source
            )
        self._model = model.to(self._platform.device).eval()
        # Greedy, and with no end token, whatever the checkpoint recommends.
        self._model.generation_config.update(
            do_sample=False, eos_token_id=None, pad_token_id=PADDING, repetition_penalty=None
        )

    def run(self, jobs: Sequence[Job]) -> tuple[float, list[list[int]]]:
        """Return the seconds taken, and of each row's output the part that was asked for."""
        width = max(len(job.prompt) for job in jobs)
        longest = max(job.output_tokens for job in jobs)
        padded = [[PADDING] * (width - len(job.prompt)) + job.prompt for job in jobs]
        mask = [[0] * (width - len(job.prompt)) + [1] * len(job.prompt) for job in jobs]
        device = self._platform.device
        with self._platform.activate(), torch.inference_mode():
            began = time.perf_counter()
            rows = self._model.generate(
                input_ids=torch.tensor(padded, device=device),
                attention_mask=torch.tensor(mask, device=device),
                max_new_tokens=longest,
            )[:, width:].tolist()
            seconds = time.perf_counter() - began
        return seconds, [row[: job.output_tokens] for row, job in zip(rows, jobs, strict=True)]
