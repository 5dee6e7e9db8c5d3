"""Finds a model's class in transformers, and builds it without weights."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from deepinfer_core.api import StartupError
from deepinfer_core.layers import MAX_EXPERTS, MAX_LAYERS

# These can name a kernel on the Hub, which transformers would download and run.
IMPLEMENTATION_KEYS = re.compile(r"_?(attn|experts)_implementation.*")

MOST = {r"(n|num|decoder)_(\w+_)?layers?": MAX_LAYERS, r"\w+_experts": MAX_EXPERTS}


class Unsupported(Exception):
    """The message says what the model has or does, as in "has attention sinks"."""


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """Turn whatever stops a model into a refusal that names it."""
    try:
        yield
    except Unsupported as error:
        raise StartupError(f"{name} cannot run through transformers: it {error}") from None
    except (StartupError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Hundreds of definitions can fail in ways of their own.
        raise StartupError(
            f"{name} cannot run through transformers: it fails with {type(error).__name__}: {error}"
        ) from error


class Definition:
    """Only classes that come with transformers are used, whatever the config's `auto_map` says."""

    def __init__(self, name: str, config: Mapping[str, Any]) -> None:
        model_type = config["model_type"]
        classes: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        known: Any = transformers.CONFIG_MAPPING
        if model_type not in known or known[model_type] not in classes:
            remote = ", and a checkpoint's own code is never run" if "auto_map" in config else ""
            raise Unsupported(
                f"has the model_type {model_type!r}, which is no causal language model in"
                f" transformers {transformers.__version__}{remote}"
            )
        self.model_class = classes[known[model_type]]
        self.name: str = self.model_class.__name__
        if name.lower() not in (
            self.name.lower(),
            f"{model_type.replace('_', '')}forcausallm".lower(),
        ):
            raise Unsupported(f"is not {self.name}, the language model of its model_type")
        if not self.model_class._can_set_attn_implementation():
            raise Unsupported("has attention code of its own, which cannot be replaced")
        _check_counts(config)
        kind = known[model_type]
        self._config = kind.from_dict(kind._decode_special_floats(_without_implementations(config)))
        self.text_config = self._config.get_text_config()

    def skeleton(self, dtype: torch.dtype, attention: str) -> Any:
        """Return the model on the meta device, with the attention that has this name."""
        with torch.device("meta"):
            model = self.model_class._from_config(
                deepcopy(self._config),
                dtype=dtype,
                attn_implementation=attention,
                experts_implementation="eager",
            )
        wide = model._keep_in_fp32_modules_strict or ()
        for name, tensor in stored_tensors(model).items():
            if tensor.is_floating_point() and any(re.search(each, name) for each in wide):
                put(model, name, tensor.float())
        return model.eval().requires_grad_(False)


def stored_tensors(model: Any) -> dict[str, Tensor]:
    """Return the parameters, and the buffers that a checkpoint holds. A tied one comes once."""
    saved = model.state_dict(keep_vars=True)
    everything = (*model.named_parameters(), *model.named_buffers())
    return {name: tensor for name, tensor in everything if name in saved}


def compute_buffers(model: Any, device: torch.device) -> None:
    """Fill in what follows from the config, such as RoPE's frequencies, as loading would."""
    stored = model.state_dict().keys()
    derived = {name: buffer for name, buffer in model.named_buffers() if name not in stored}
    for name, buffer in derived.items():
        put(model, name, torch.zeros_like(buffer, device=device))
    for module in model.modules():
        module._is_hf_initialized = not any(not b.is_meta for b in module.buffers())
    model.initialize_weights()


def put(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
    setattr(
        module, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
    )


def _check_counts(config: Mapping[str, Any]) -> None:
    """Even without weights, each layer and each expert takes time and memory to describe."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_counts(value)
        for pattern, most in MOST.items():
            if isinstance(value, int) and value > most and re.fullmatch(pattern, key):
                raise Unsupported(f"has {key} = {value:,}, and the limit is {most:,}")


def _without_implementations(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_implementations(value) if isinstance(value, dict) else deepcopy(value)
        for key, value in config.items()
        if not IMPLEMENTATION_KEYS.fullmatch(key)
    }
