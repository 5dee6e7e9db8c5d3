"""Chooses the platform, the architecture and the backends that some settings call for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch

from deepinfer_core.api import (
    Architecture,
    Backends,
    Platform,
    Quantization,
    Ranks,
    Settings,
    SettingsError,
    StartupError,
    Target,
    TensorGroup,
    Vocabulary,
)
from deepinfer_core.engine.startup.fallback import (
    CORE_FEATURES,
    FEATURES,
    LISTED_FEATURES,
    combine,
    provided,
)
from deepinfer_core.loader.checkpoint import Checkpoint
from deepinfer_core.registry import Choice, Registry, other_models, with_declared


class Resolver:
    """Takes the choices in the order in which each depends on the last, and keeps the reasons."""

    def __init__(self, settings: Settings) -> None:
        self.registry = Registry(settings.plugins)
        self.settings = settings = with_declared(settings)
        self.choices: list[Choice] = []
        self.ranks: Ranks | None = None
        # Until ranks connect, it serves only to describe a share.
        self.tensor_group = TensorGroup(0, settings.tensor_parallel_size, _unconnected)
        self.draft_checkpoints: dict[str, Checkpoint] = {}
        named = None if settings.accelerator == "auto" else settings.accelerator
        self.platform: Platform = build(self.choose("platform", name=named, settings=settings))

    def choose(self, kind: str, **arguments: Any) -> Choice:
        self.choices.append(self.registry.choose(kind, **arguments))
        return self.choices[-1]

    def architecture(self, checkpoint: Checkpoint, *, drafts: bool = False) -> Architecture:
        """A model that only `drafts` is neither quantised on load nor split."""
        settings, config = self.settings, checkpoint.config
        if drafts:
            settings = settings.model_copy(update={"quantization": None})
        choice = self._choose_model(checkpoint, settings, config)
        self.choices.append(replace(choice, passed_over={}))
        architecture = self._build_architecture(choice, checkpoint, settings, config)
        on_load = settings.quantization and not config.get("quantization_config")
        if on_load and not any(choice.kind == "weight_format" for choice in self.choices):
            raise SettingsError(f"quantization: {choice.chosen} cannot be quantised on load")
        if self.tensor_group.size > 1 and not drafts:
            architecture.split(self.tensor_group)
        return architecture

    def _find_model(
        self, checkpoint: Checkpoint, settings: Settings, config: Mapping[str, Any]
    ) -> Architecture:
        choice = self._choose_model(checkpoint, settings, config)
        return self._build_architecture(choice, checkpoint, settings, config)

    def _build_architecture(
        self, choice: Choice, checkpoint: Checkpoint, settings: Settings, config: Mapping[str, Any]
    ) -> Architecture:
        architecture: Architecture = build(choice)
        if described := config.get("quantization_config"):
            method = described.get("quant_method") if isinstance(described, dict) else None
            if settings.quantization not in (None, method):
                raise SettingsError(
                    f"quantization is {settings.quantization!r}, but the checkpoint is quantised"
                    f" already, with {method!r}: leave the setting out"
                )
            architecture.quantize(
                partial(self._stored_format, method, checkpoint, settings, config)
            )
        elif settings.quantization:
            architecture.quantize(partial(self._format_on_load, settings, config))
        return architecture

    def _format_on_load(self, settings: Settings, config: Mapping[str, Any]) -> Quantization:
        name = settings.quantization
        try:
            choice = self.choose("weight_format", name=name, settings=settings, config=config)
        except StartupError as error:
            raise SettingsError(
                f"quantization: weights cannot be turned into {name!r} on load ({error})"
            ) from None
        quantization: Quantization = build(choice)
        return quantization

    def _stored_format(
        self, method: object, checkpoint: Checkpoint, settings: Settings, config: Mapping[str, Any]
    ) -> Quantization:
        if not isinstance(method, str):
            raise StartupError("config.json: quantization_config names no quant_method")
        try:
            choice = self.choose("weight_format", name=method, settings=settings, config=config)
        except StartupError as error:
            raise StartupError(
                f"quantisation {method!r} is not supported for this model ({error}); use a"
                " bfloat16, float16 or float32 checkpoint"
            ) from None
        quantization: Quantization = build(choice)
        dummy = settings.load_format == "dummy"
        return quantization if dummy else checkpoint.as_stored(quantization)

    def _choose_model(
        self, checkpoint: Checkpoint, settings: Settings, config: Mapping[str, Any]
    ) -> Choice:
        choose = partial(
            self.registry.choose,
            "model",
            settings=settings,
            config=config,
            find_model=partial(self._find_model, checkpoint),
        )
        match config.get("architectures") or None, config.get("model_type"):
            case [str(name), *_], str(model_type) if _spells(name, model_type, "Model"):
                pass  # It was saved without its head, which may be tied.
            case [str(name), *_], _:
                return choose(name=name.removeprefix("FSDP"))  # FSDP renames the class.
            case None, str(model_type):
                pass
            case _:
                raise StartupError('config.json names no architecture under "architectures"')
        offered = choose()
        for candidate in filter(None, (offered.chosen, *offered.passed_over)):
            if _spells(candidate, model_type, "ForCausalLM"):
                return choose(name=candidate)
        raise StartupError(
            f"no plugin offers a model for the model_type {model_type!r}{other_models()}"
        )

    def drafter(self, architecture: Architecture, config: Mapping[str, Any]) -> Choice:
        return self.choose(
            "drafter",
            settings=self.settings,
            architecture=architecture,
            config=config,
            read_config=lambda name: self.draft_checkpoint(name).config,
        )

    def draft_checkpoint(self, name: str) -> Checkpoint:
        """Open it only once, so that its identity is that of the files that are read."""
        if name not in self.draft_checkpoints:
            self.draft_checkpoints[name] = Checkpoint.open(name)
        return self.draft_checkpoints[name]

    def constraint_engine(self, vocabulary: Vocabulary) -> Choice:
        return self.choose("constraint_engine", settings=self.settings, vocabulary=vocabulary)

    def cache_store(self) -> Choice:
        choice = self.choose("cache_store", settings=self.settings)
        if choice.offer and not self.settings.enable_prefix_caching:
            raise SettingsError("a cache store needs enable_prefix_caching")
        return choice

    def rule_out_invariance(self) -> None:
        """Take note that no backend can give the model one answer."""
        if self.settings.batch_invariant:
            raise SettingsError(
                "batch_invariant is set, but this model's own code is not batch-invariant"
            )
        self.settings = self.settings.model_copy(update={"batch_invariant": False})

    def target(self, features: frozenset[str], native_dtype: str | None = None) -> Target:
        """Settle the type and the mode that the backends are to run in."""
        dtype: str = self.settings.dtype
        if dtype == "auto":
            dtype = native_dtype or self.platform.default_dtype
        if self.settings.kv_cache_dtype == "fp8" and "dense_attention" in features:
            features |= {"fp8_kv_cache"}
        target = Target(self.settings, self.platform, getattr(torch, dtype), features, self.ranks)
        if self.settings.batch_invariant is None:
            cheap = self._invariance_is_cheap(target)
            self.settings = self.settings.model_copy(update={"batch_invariant": cheap})
        return replace(target, settings=self.settings)

    def _invariance_is_cheap(self, target: Target) -> bool:
        """Ask the backends that would be taken without the mode, so that it displaces none."""
        platform, taken = self.choices[0].offer, len(self.choices)
        if not (platform and platform.cheap_invariance):
            return False
        self.backend_choices(target)
        # These include the backends that others leave some of their work to.
        offers = [choice.offer for choice in self.choices[taken:]]
        del self.choices[taken:]
        return all(offer and offer.batch_invariant and offer.cheap_invariance for offer in offers)

    def backend_choices(self, target: Target) -> list[Choice]:
        return [self._choose_backend(kind.name, target) for kind in fields(Backends)]

    def _choose_backend(self, kind: str, target: Target) -> Choice:
        choose = partial(self.registry.choose, kind, invariant=target.invariant, target=target)
        choice = choose(name=getattr(self.settings.backends, kind))
        if choice.offer and choice.offer.partial:
            base = self._with_fallbacks(_base(choice, choose), choose, target.features)
            self.choices.append(replace(base, passed_over={}))
            choice = _stack(choice, base, target.features)
        elif choice.offer:
            choice = self._with_fallbacks(choice, choose, target.features)
        self.choices.append(choice)
        return choice

    def _with_fallbacks(
        self, first: Choice, choose: Callable[..., Choice], features: frozenset[str]
    ) -> Choice:
        """Leave each feature that a backend lacks to the next that has it."""
        assert first.offer
        # A feature that the core does not know concerns the kinds of backend that declare it.
        required = features & FEATURES.get(first.kind, frozenset())
        lacking = (required | (features - CORE_FEATURES)) - provided(first.offer)
        fallbacks: list[Choice] = []
        takers: dict[str, str] = {}
        for other in _whole_offers(first, choose) if lacking else ():
            assert other.offer
            if taken := lacking & provided(other.offer):
                fallbacks.append(replace(other, passed_over={}))
                takers |= dict.fromkeys(sorted(taken), other.offer.name)
                if not (lacking := lacking - taken):
                    break
        if missing := sorted(lacking & required):
            raise StartupError(
                f"{first.kind} {first.chosen!r} has no {', '.join(missing)}, and no other can do"
                f" that ({first.reasons})"
            )
        self.choices += fallbacks
        return _chain(replace(first, fallbacks=takers), fallbacks) if fallbacks else first


def _unconnected(_: torch.Tensor) -> torch.Tensor:
    raise AssertionError("tensor_parallel_size needs an engine of several ranks")


def _spells(name: str, model_type: str, suffix: str) -> bool:
    """Whether a class has the name that transformers gives to this type of model."""
    return name.lower() == f"{model_type.replace('_', '')}{suffix}".lower()


def unproven(choices: Iterable[Choice]) -> list[Choice]:
    """Return the choices whose backends have never been run on the present chip."""
    return [choice for choice in choices if choice.offer and not choice.offer.proven]


def _whole_offers(top: Choice, choose: Callable[..., Choice]) -> Iterator[Choice]:
    """Yield the other offers that could be chosen and are not partial, best first."""
    for name in top.passed_over:
        with suppress(StartupError):
            other = choose(name=name)
            if other.offer and other.offer.priority >= 0 and not other.offer.partial:
                yield other


def _base(top: Choice, choose: Callable[..., Choice]) -> Choice:
    """Find the backend for what a partial one leaves out."""
    if base := next(_whole_offers(top, choose), None):
        return base
    raise StartupError(
        f"{top.kind} {top.chosen!r} does only some of the work, and no other can do the rest"
        f" ({top.reasons})"
    )


def _stack(top: Choice, base: Choice, features: frozenset[str]) -> Choice:
    """Return the two as one backend, which promises only what both do."""
    upper, lower = top.offer, base.offer
    assert upper and lower

    def build_both() -> Any:
        both = upper.build(below := build(base))
        if top.kind == "gemm" and (unknown := (features & LISTED_FEATURES) - provided(upper)):
            rest = CORE_FEATURES - unknown
            return combine(top.kind, [(rest, both), (CORE_FEATURES, below)])
        return both

    offer = replace(
        upper,
        build=build_both,
        capturable=upper.capturable and lower.capturable,
        proven=upper.proven and lower.proven,
        partial=False,
    )
    reasons = {**top.passed_over, lower.name: f"does what {upper.name} leaves out"}
    return replace(top, offer=offer, passed_over=reasons, fallbacks=base.fallbacks)


def _chain(first: Choice, fallbacks: Sequence[Choice]) -> Choice:
    """Return a backend and its fallbacks as one, which promises only what all do."""
    links = [(choice, choice.offer) for choice in (first, *fallbacks) if choice.offer]
    offers = [offer for _, offer in links]
    offer = replace(
        offers[0],
        build=lambda: combine(
            first.kind, [(provided(o), build(choice)) for choice, o in links], first.fallbacks
        ),
        batch_invariant=all(offer.batch_invariant for offer in offers),
        capturable=all(offer.capturable for offer in offers),
        proven=all(offer.proven for offer in offers),
    )
    reasons = dict(first.passed_over)
    for name in set(first.fallbacks.values()):
        taken = ", ".join(feature for feature, taker in first.fallbacks.items() if taker == name)
        reasons[name] = f"does {taken}, which {first.chosen} lacks"
    return replace(first, offer=offer, passed_over=reasons)


def build(choice: Choice) -> Any:
    if choice.offer is None:
        raise StartupError(f"no {choice.kind} can be used here ({choice.reasons})")
    try:
        return choice.offer.build()
    except StartupError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise StartupError(f"{choice.kind} {choice.chosen!r} failed to start: {cause}") from error


def build_if_offered(choice: Choice | None) -> Any:
    """Return None for a part that an engine can do without, if no plugin offers it."""
    return build(choice) if choice and choice.offer else None


def build_backends(choices: list[Choice]) -> Backends:
    return Backends(**{choice.kind: build(choice) for choice in choices})
