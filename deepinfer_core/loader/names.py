"""Matching the tensors that a model lists with those that a checkpoint holds."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from deepinfer_core.api import TensorPart, TensorSpec

# What torch.compile, FSDP, activation checkpointing and DDP add to the names in a state_dict().
_WRAPPERS = re.compile(
    r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.|^(?:module\.)+"
)
BODY = "model."
# Where a multimodal model keeps its text model, as transformers 4 and 5 spell it.
_TEXT_MODEL = re.compile(r"^(?:model\.)?language_model\.(?:model\.)?(lm_head\.)?")
# No score of a text depends on these.
_INERT = re.compile(
    r"rotary_emb\.\w*(?:inv_freq|_cached)$"  # Tables that follow from the config.
    r"|\._extra_state$"  # A layer's bookkeeping.
    r"|^(?:v_head|value_head|reward_head|score|classifier)\."  # Heads that training adds.
    r"|^(?:model\.)?(?:mtp|mtp_layers|medusa_head)\."  # Heads that draft further tokens.
    # What reads images and sound.
    r"|^(?:model\.)?(?:vision_tower|visual|audio_tower|embed_vision|embed_audio)\."
    r"|^(?:model\.)?(?:vision_embedder|mm_projector|multi_modal_projector)\."
)


def unwrap(name: str) -> str:
    while (shorter := _WRAPPERS.sub("", name)) != name:
        name = shorter
    # transformers 5 saves Kimi K2.5 so: a rule for its image encoder catches the text model too.
    name = name.replace("language_model.model.blocks.", "language_model.model.layers.")
    return _TEXT_MODEL.sub(lambda found: found[1] or BODY, name)


def is_inert(name: str) -> bool:
    return bool(_INERT.search(unwrap(name)))


def find(specs: Mapping[str, TensorSpec], stored: Collection[str]) -> dict[str, TensorPart]:
    """Return where among the `stored` names each listed tensor is, for those that are there."""
    by_plain_name = {unwrap(name): name for name in stored} | {name: name for name in stored}
    found = {}
    for name, spec in specs.items():
        for part in (TensorPart(name, spec.shape), *spec.also):
            # A model without its head is saved without this prefix.
            source = by_plain_name.get(part.name) or by_plain_name.get(part.name.removeprefix(BODY))
            if source:
                found[name] = replace(part, name=source)
                break
    return found


def tie(specs: Mapping[str, TensorSpec], found: Mapping[str, TensorPart]) -> dict[str, TensorPart]:
    """Let one of two tied tensors stand for the other. Where both are stored, each is used."""
    tied = dict(found)
    for name, spec in specs.items():
        if spec.tied_to and (part := found.get(name) or found.get(spec.tied_to)):
            tied.setdefault(name, part)
            tied.setdefault(spec.tied_to, part)
    return tied


def unused(stored: Iterable[str], found: Mapping[str, TensorPart]) -> list[str]:
    """Return the stored tensors that were not found a use, and that might change an answer."""
    used = {part.name for part in found.values()}
    return [name for name in stored if name not in used and not is_inert(name)]
