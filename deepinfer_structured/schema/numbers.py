"""Conditions on numbers, as sets of their decimal spellings."""

from __future__ import annotations

from decimal import Decimal
from functools import cache

from deepinfer_structured.language import (
    ANY_CHAR,
    ANYTHING,
    State,
    Term,
    both,
    complement,
    either,
    literal,
    one_of,
    optional,
    repeat,
    sequence,
)

MAX_MODULUS = 1_000

_DIGITS = "0123456789"
_DIGIT, _NONZERO, _ZERO = one_of(_DIGITS), one_of(_DIGITS[1:]), one_of("0")
_MINUS, _POINT = one_of("-"), one_of(".")
_POSITIVE = sequence(_NONZERO, repeat(_DIGIT))
_WHOLE = either(_ZERO, _POSITIVE)
_FRACTION = sequence(_POINT, repeat(_DIGIT, 1))
_EXPONENT = sequence(one_of("eE"), optional(one_of("+-")), repeat(_DIGIT, 1, 2))
_HAS_NONZERO = sequence(ANYTHING, _NONZERO, ANYTHING)

ANY_NUMBER = sequence(optional(_MINUS), _WHOLE, optional(_FRACTION), optional(_EXPONENT))
INTEGER = either(_ZERO, sequence(optional(_MINUS), _POSITIVE))
NOT_INTEGER = sequence(ANYTHING, _POINT, _HAS_NONZERO)

# A double tells apart decimals of up to 15 significant digits. Beyond that, 0.999... reads as 1.
_DECIMAL = either(
    both(sequence(_POSITIVE, _FRACTION), repeat(ANY_CHAR, 0, 16)),
    sequence(literal("0."), repeat(_ZERO, 0, 20), _DIGIT),
    sequence(literal("0."), repeat(_ZERO, 0, 20), _NONZERO, repeat(_DIGIT, 1, 14)),
)
COMPARABLE = either(INTEGER, _DECIMAL, sequence(_MINUS, both(_DECIMAL, _HAS_NONZERO)))
"""The spellings for which the conditions below are exact: no exponent and no negative zero."""


def exact(number: float) -> Decimal:
    return Decimal(int(number)) if number == int(number) else Decimal(repr(number))


def equal_to(number: float) -> Term:
    whole, fraction = _split(number)
    tail = sequence(_POINT, literal(fraction), repeat(_ZERO))
    sign = "-" if number < 0 else ""
    return sequence(literal(sign + whole), tail if fraction else optional(tail))


def greater_than(number: float) -> Term:
    if number >= 0:
        return _larger_magnitude(number)
    return complement(either(sequence(_MINUS, _larger_magnitude(number)), equal_to(number)))


def at_least(number: float) -> Term:
    return either(greater_than(number), equal_to(number))


@cache
def multiple_of(step: float) -> Term | None:
    """Return an automaton that keeps the remainder, or None if there would be too many."""
    whole, fraction = _split(step)
    modulus, places = int(whole + fraction), len(fraction)
    if modulus > MAX_MODULUS:
        return None

    # A state is the remainder so far, and the number of digits read after the point, if any.
    states = {
        (remainder, read): State(remainder * 10 ** (places - (read or 0)) % modulus == 0)
        for remainder in range(modulus)
        for read in (None, *range(places + 1))
    }
    for (remainder, read), state in states.items():
        if read == places:
            state.edges.append((_ZERO, state))
            continue
        if read is None:
            state.edges += [(_MINUS, state), (_POINT, states[remainder, 0])]
        for digit in _DIGITS:
            after = (remainder * 10 + int(digit)) % modulus, None if read is None else read + 1
            state.edges.append((one_of(digit), states[after]))
    return states[0, None]


def _split(number: float) -> tuple[str, str]:
    whole, _, fraction = f"{exact(number).copy_abs():f}".partition(".")
    return whole, fraction


def _larger_magnitude(number: float) -> Term:
    whole, fraction = _split(number)
    options = [sequence(repeat(_DIGIT, len(whole) + 1), optional(_FRACTION))]
    for place, digit in enumerate(whole):
        left = len(whole) - place - 1
        larger = one_of(_DIGITS[int(digit) + 1 :])
        rest = sequence(repeat(_DIGIT, left, left), optional(_FRACTION))
        options.append(sequence(literal(whole[:place]), larger, rest))
    for place, digit in enumerate(fraction):
        larger = one_of(_DIGITS[int(digit) + 1 :])
        options.append(sequence(literal(f"{whole}.{fraction[:place]}"), larger, ANYTHING))
    return either(*options, sequence(literal(f"{whole}.{fraction}"), _HAS_NONZERO))
