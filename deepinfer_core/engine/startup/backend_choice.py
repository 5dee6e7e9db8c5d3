"""Chooses one kind of backend, and the others that do what it leaves out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from deepinfer_core.api import StartupError, Target
from deepinfer_core.engine.startup.fallback import (
    CORE_FEATURES,
    FEATURES,
    LISTED_FEATURES,
    combine,
    provided,
)
from deepinfer_core.registry import Choice, Registry, build


def choose_backend(registry: Registry, kind: str, target: Target) -> list[Choice]:
    """Return the choices that take part. The last one builds them all as one backend."""
    choose = partial(registry.choose, kind, invariant=target.invariant, target=target)
    top = choose(name=getattr(target.settings.backends, kind))
    if not top.offer:
        return [top]
    if not top.offer.partial:
        return _with_fallbacks(top, choose, target.features)
    *fallbacks, base = _with_fallbacks(_base(top, choose), choose, target.features)
    return [*fallbacks, replace(base, passed_over={}), _stack(top, base, target.features)]


def _with_fallbacks(
    first: Choice, choose: Callable[..., Choice], features: frozenset[str]
) -> list[Choice]:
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
    if not fallbacks:
        return [first]
    return [*fallbacks, _chain(replace(first, fallbacks=takers), fallbacks)]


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
