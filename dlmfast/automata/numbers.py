"""The automata of JSON numbers: within bounds, and multiples of a number.

A validator reads a number with a fraction or an exponent as the nearest double. So each bound is moved inwards to a
double, which no rounding can cross.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from . import dfa
from .dfa import NOTHING, Dfa
from .regex import whole_text

WHOLE, DECIMAL = "0|[1-9][0-9]*", r"(0|[1-9][0-9]*)\.[0-9]+"
# A divisor takes a state for each remainder. Of one whose digits are a larger number, this many multiples are listed.
MOST_REMAINDERS = 1000
# Beside a divisor, a fraction is written only below this, where a double still holds six decimals.
PRECISE = 10**9
# Stands in for the least double above 0, whose decimals would take 324 states.
TINY = Fraction(1, 10**20)
# Above this, a number may be read as infinity.
LARGEST_EXPONENT, EXPONENT = 307, "[0-2]?[0-9]{1,2}|30[0-7]"


class Bound(NamedTuple):
    value: int | float
    exclusive: bool = False


def exact(number: int | float) -> Fraction:
    """The number as its JSON text has it."""
    return Fraction(str(number))


@functools.cache
def numbers(
    lower: tuple[Bound, ...] = (), upper: tuple[Bound, ...] = (), whole: bool = False, divisor: Fraction | None = None
) -> Dfa:
    if not lower and not upper and divisor is None:
        return whole_text(f"-?({WHOLE})" + ("" if whole else rf"(\.[0-9]+)?([eE][+-]?({EXPONENT}))?"))
    negated = [Bound(-value, exclusive) for value, exclusive in upper]
    low, high = (
        max(map(_least_integer, lower), default=-math.inf),
        -max(map(_least_integer, negated), default=-math.inf),
    )
    options = [_signed(functools.partial(_between, WHOLE), low, high)]
    if not whole:
        low, high = (
            max(map(_least_double, lower), default=-math.inf),
            -max(map(_least_double, negated), default=-math.inf),
        )
        if divisor is None:
            options += [_signed(functools.partial(_between, DECIMAL), low, high), _signed(_scientific, low, high)]
        else:
            options.append(_signed(functools.partial(_between, DECIMAL), max(low, -PRECISE), min(high, PRECISE)))
    within = dfa.minimise(dfa.union(options))
    if divisor is None:
        return within
    return dfa.minimise(dfa.intersect(within, multiples(divisor) or _listed_multiples(divisor, low, high)))


def fractions() -> Dfa:
    """Numbers that are not whole, also as doubles."""
    return whole_text(r"-?(0|[1-9][0-9]{0,8})\.[0-9]{0,5}[1-9]0*")


def precise() -> Dfa:
    """Numbers with so few digits that doubles and decimals agree on what they are no multiple of."""
    return whole_text(r"-?(0|[1-9][0-9]{0,5})(\.[0-9]{1,4})?")


@functools.cache
def multiples(divisor: Fraction) -> Dfa | None:
    """Of the numbers without an exponent, it accepts the multiples. None if that needs too many states."""
    places = len(_digits(divisor).partition(".")[2])
    modulus = int(divisor * 10**places)
    if modulus > MOST_REMAINDERS:
        return None

    # A state is the remainder, and the number of decimals so far, which is None before the point.
    def moves(state: tuple[int, int | None]) -> Iterator[tuple[int, Any]]:
        remainder, decimals = state
        if decimals is None:
            yield from ((ord("-"), state), (ord("."), (remainder, 0)))
        if decimals == places:
            yield ord("0"), state
            return
        for digit in range(10):
            yield ord("0") + digit, ((remainder * 10 + digit) % modulus, None if decimals is None else decimals + 1)

    divides = dfa.explore((0, None), moves, lambda state: state[0] * 10 ** (places - (state[1] or 0)) % modulus == 0)
    return dfa.minimise(divides)


def _listed_multiples(divisor: Fraction, low: Any, high: Any) -> Dfa:
    """The multiples nearest to 0, or to the bound that is nearest to it."""
    middle = round(min(max(low, 0), high) / divisor)
    values = (count * divisor for count in range(middle - MOST_REMAINDERS, middle + MOST_REMAINDERS + 1))
    return dfa.minimise(dfa.texts(_digits(value).encode() for value in values))


def _least_integer(bound: Bound) -> Any:
    value = max(exact(bound.value), Fraction(bound.value))
    return math.floor(value) + 1 if bound.exclusive else math.ceil(value)


def _least_double(bound: Bound) -> Any:
    if bound.value == 0:
        return TINY if bound.exclusive else 0
    if abs(bound.value) >= 10 ** (LARGEST_EXPONENT + 1):
        return math.inf if bound.value > 0 else -(10 ** (LARGEST_EXPONENT + 1))
    double = float(bound.value)
    if bound.exclusive or double < bound.value or exact(double) < exact(bound.value):
        double = math.nextafter(double, math.inf)
    return exact(double)


def _signed(magnitudes: Any, low: Any, high: Any) -> Dfa:
    if low > high or low == math.inf or high == -math.inf:
        return NOTHING
    positive = magnitudes(max(low, 0), high) if high >= 0 else NOTHING
    negative = dfa.concatenate(dfa.texts([b"-"]), magnitudes(max(-high, 0), -low)) if low < 0 else NOTHING
    return dfa.union([positive, negative])


@functools.cache
def _between(syntax: str, low: Any, high: Any) -> Dfa:
    within = whole_text(syntax)
    if low > 0:
        within = dfa.intersect(within, _compared(low, wrong=-1))
    return within if high == math.inf else dfa.intersect(within, _compared(high, wrong=1))


def _scientific(low: Any, high: Any) -> Dfa:
    """With one digit before the point, in the powers of ten that lie wholly within the bounds."""
    least = -LARGEST_EXPONENT if low == 0 else _power(low) + (low > Fraction(10) ** _power(low))
    most = LARGEST_EXPONENT if high == math.inf else _power(high) - 1 if high else -math.inf
    least, most = max(least, -LARGEST_EXPONENT), min(most, LARGEST_EXPONENT)
    if least > most:
        return NOTHING
    sides = {r"\+?0?": (max(least, 0), most), "-0?": (max(-most, 1), -least)}
    exponents = [
        dfa.concatenate(whole_text(sign), _between(WHOLE, *ends)) for sign, ends in sides.items() if ends[0] <= ends[1]
    ]
    return dfa.concatenate(whole_text(r"[1-9](\.[0-9]+)?[eE]"), dfa.union(exponents))


def _power(value: Fraction) -> int:
    """The exponent of its first digit."""
    return Decimal(_digits(value)).adjusted()


def _compared(bound: Fraction, wrong: int) -> Dfa:
    """Of the numbers without sign or exponent, it refuses those below the bound if `wrong` is -1, or above it if 1."""
    whole, _, decimals = _digits(bound).partition(".")
    text = f"{whole}.{decimals}"

    # A state is how much of the bound has been passed, or None once the order is settled, and the order so far.
    def after(read: int | None, order: int, character: str) -> tuple[int | None, int]:
        if read is None:
            return None, order
        if (character == ".") != (read == len(whole)):
            return None, -1 if character == "." else 1
        expected = text[read : read + 1] or "0"
        order = order or (character > expected) - (character < expected)
        return (None, order) if order and read >= len(whole) else (min(read + 1, len(text)), order)

    def final(state: tuple[int | None, int]) -> bool:
        read, order = state
        if read is not None:
            order = -1 if read < len(whole) else order or -bool(text[read:].strip("0."))
        return order != wrong

    return dfa.explore(
        (0, 0), lambda state: ((ord(each), after(state[0], state[1], each)) for each in "0123456789."), final
    )


def _digits(value: Fraction) -> str:
    """In full, without an exponent. Its decimals must end."""
    places = 0
    while (value * 10**places).denominator != 1:
        places += 1
    digits = str(abs(int(value * 10**places))).zfill(places + 1)
    return "-" * (value < 0) + (f"{digits[:-places]}.{digits[-places:]}" if places else digits)
