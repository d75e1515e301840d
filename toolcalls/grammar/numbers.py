"""Terminals for the numbers within a range.

llguidance's own ranges refuse valid spellings, such as 0.9 below 0.95, and the sampler would then
turn them into other numbers.
"""

import decimal
import math
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction

from callwright.toolcalls.grammar.rules import either

_DIGITS = 40  # on each side of the point; it keeps every number finite
_WHOLE = rf"(0|[1-9][0-9]{{0,{_DIGITS - 1}}})"
_FRACTION = rf"(\.[0-9]{{1,{_DIGITS}}})?"
_EXPONENTS = range(-99, 100)
_MOST_FRACTIONS = 1000
_EXACT = decimal.Context(prec=400)


def inclusive(bound: float, *, is_upper: bool, is_exclusive: bool, is_integer: bool) -> Decimal:
    """An inclusive decimal bound that admits the same written numbers as the schema's bound."""
    if is_exclusive and not is_integer and abs(bound) < 1e300:
        bound = math.nextafter(bound, -math.inf if is_upper else math.inf)
    exact = Decimal(int(bound) if bound == int(bound) else repr(bound))
    exact = max(min(exact, Decimal("1e101")), Decimal("-1e101"))
    step = Decimal(1) if is_integer else Decimal(f"1e-{_DIGITS}")
    rounded = exact.quantize(
        step, decimal.ROUND_FLOOR if is_upper else decimal.ROUND_CEILING, _EXACT
    )
    if is_exclusive and is_integer and rounded == exact:
        return _EXACT.add(rounded, -1 if is_upper else 1)
    return rounded


def fractions_for(step: Fraction) -> str | None:
    """A pattern for the decimals of the step's multiples, or None unless the step divides 1."""
    count = step.denominator
    places = next((n for n in range(_DIGITS) if 10**n % count == 0), None)
    if step.numerator != 1 or places is None:
        return None
    if count == 10**places:
        return rf"(\.[0-9]{{1,{places}}}0{{0,9}})?" if places else r"(\.0{1,9})?"
    if count > _MOST_FRACTIONS:
        return None
    digits = (f"{n * 10**places // count:0{places}}".rstrip("0") or "0" for n in range(count))
    return rf"(\.({'|'.join(digits)})0{{0,9}})?"


def number(low: Decimal | None, high: Decimal | None, fraction: str | None) -> str | None:
    """`fraction` is a pattern for the point and what follows, or None for any."""
    if low is not None and high is not None and low > high:
        return None
    options: list[str] = []
    if high is None or high >= 0:
        options += _magnitudes(max(low or Decimal(0), Decimal(0)), high, fraction)
    if low is None or low < 0:
        least = min(high or Decimal(0), Decimal(0)).copy_abs()
        most = None if low is None else low.copy_negate()
        options += (f'"-" ({one})' for one in _magnitudes(least, most, fraction))
    return either(options)


def _magnitudes(least: Decimal, most: Decimal | None, fraction: str | None) -> Iterator[str]:
    limits = [f"/{_WHOLE}{_FRACTION if fraction is None else fraction}/"]
    if least:
        limits.append(f"/{_above(least)}|{_equal(least)}/")
    if most is not None:
        limits.append(f"~/{_above(most)}/")
    yield " & ".join(limits)
    if fraction is None:
        # An exponent is allowed only if every mantissa then gives a number within the range.
        for mantissa, reach in ((rf"[1-9]{_FRACTION}", 1), (r"1(\.0)?", 0)):
            powers = [
                power
                for power in _EXPONENTS
                if least <= Decimal(f"1e{power}")
                and (most is None or Decimal(f"1e{power + reach}") <= most)
            ]
            if powers:
                yield f"/{mantissa}[eE]({'|'.join(map(_exponent, powers))})/"


def _exponent(power: int) -> str:
    return ("-" if power < 0 else r"\+?") + "0?" * (abs(power) < 10) + str(abs(power))


def _digits(bound: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{bound.copy_abs():f}".partition(".")
    return whole, fraction.rstrip("0")


def _equal(bound: Decimal) -> str:
    whole, fraction = _digits(bound)
    return rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0*)?"


def _above(bound: Decimal) -> str:
    """Numbers that are longer, or first differ from the bound by a higher digit."""
    whole, fraction = _digits(bound)
    wholes = [f"[0-9]{{{len(whole) + 1},}}"]
    wholes += (f"{start}[0-9]{{{len(whole) - 1 - at}}}" for at, start in _raised(whole))
    fractions = [f"{fraction}0*[1-9]", *(start for _, start in _raised(fraction))]
    return rf"({'|'.join(wholes)})(\.[0-9]*)?|{whole}\.({'|'.join(fractions)})[0-9]*"


def _raised(digits: str) -> Iterator[tuple[int, str]]:
    for at, digit in enumerate(digits):
        if digit != "9":
            yield at, f"{digits[:at]}[{int(digit) + 1}-9]"
