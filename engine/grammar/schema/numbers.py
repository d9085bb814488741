"""Rules for JSON numbers. One with bounds is written without an exponent, so that its digits can be compared."""

import math
from fractions import Fraction

from engine.grammar.ebnf import Rules, Unenforceable
from engine.grammar.regular.expression import (
    ANYTHING,
    Chars,
    Expression,
    Multiple,
    both,
    complement,
    concat,
    either,
    repeat,
    text,
)
from engine.grammar.regular.pattern import whole_match
from engine.grammar.regular.rules import RegularWriter
from engine.grammar.schema.case import Case

PLACES = 15  # digits after the point, unless a bound is too small for them
MAX_DIGITS = 40  # on either side of the point; a bound further out is drawn in
_EXACT = 2**53  # from here on a float holds whole numbers only

_DIGIT = Chars.of("0123456789")
_WHOLE = r"(0|[1-9]\d*)"
_KEYWORDS = ("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


class NumberWriter:
    def __init__(self, rules: Rules) -> None:
        self._regular = RegularWriter(rules, quoted=False)

    def write(self, case: Case, whole: bool) -> str:
        node = next(case.having(*_KEYWORDS), None)
        if node is None:
            return self._regular.write([whole_match(f"-?{_WHOLE}" + ("" if whole else r"(\.\d+)?([eE][+-]?\d\d?)?"))])
        numbers = _bounded(case, whole)
        try:
            return self._regular.write([numbers])
        except Unenforceable as error:
            raise node.refuse(next(key for key in _KEYWORDS if key in node.keywords), error) from None


def _bounded(case: Case, whole: bool) -> Expression:
    divisor = _divisor(case)
    whole = whole or divisor is not None
    bounds = [bound for keyword in _KEYWORDS[1:] for bound in case.values(keyword) if bound]
    places = 0 if whole else min(max([PLACES, *(3 - math.floor(math.log10(abs(b))) for b in bounds)]), MAX_DIGITS)
    # Rounding to a float never carries a fraction across a bound, as long as floats tell its neighbours apart.
    shape = whole_match(_WHOLE if whole else rf"{_WHOLE}|(0|[1-9]\d{{0,14}})\.\d{{1,{places}}}")
    if divisor:
        shape = both(shape, Multiple(divisor))
    low = _lowest(case.values("minimum"), case.values("exclusiveMinimum"), places)
    high = -_lowest([-v for v in case.values("maximum")], [-v for v in case.values("exclusiveMaximum")], places)
    negative = concat(text("-"), both(shape, _between(max(-high, 1), -low, places)))
    return either(negative, both(shape, _between(max(low, 0), high, places)))


def _divisor(case: Case) -> int | None:
    divisors = []
    for node in case.having("multipleOf"):
        if node.keywords["multipleOf"] % 1:
            raise node.refuse("multipleOf", "only whole numbers are supported")
        divisors.append(int(node.keywords["multipleOf"]))
    return math.lcm(*divisors) if divisors else None


def _lowest(inclusive: list[float], exclusive: list[float], places: int) -> float:
    """The least number allowed, in units of its last place, or minus infinity."""
    scale = 10**places
    units = [math.ceil(_value(bound) * scale) for bound in inclusive]
    for bound in exclusive:
        if abs(bound) >= _EXACT:
            units.append((int(bound) + 1) * scale)
        else:
            units.append(math.ceil(_value(math.nextafter(bound, math.inf)) * scale))
    return max(units, default=-math.inf)


def _value(bound: float) -> Fraction:
    """0.1 as it was written, and not as the float just above it."""
    return Fraction(bound) if abs(bound) >= _EXACT else Fraction(repr(bound))


def _between(low: float, high: float, places: int) -> Expression:
    """Of numbers without a sign, those from `low` to `high` units of the last place."""
    if high != math.inf:
        high = min(high, max(low, 10 ** (MAX_DIGITS + places)))
    if low > high:
        return either()
    too_high = either() if high == math.inf else _at_least(int(high) + 1, places)
    return both(_at_least(int(low), places), complement(too_high))


def _at_least(units: int, places: int) -> Expression:
    """Right only about well-formed numbers without a sign."""
    whole, fraction = divmod(units, 10**places)
    digits, decimals = str(whole), f"{fraction:0{places}}".rstrip("0")
    longer = concat(repeat(_DIGIT, len(digits) + 1, len(digits) + 1), ANYTHING)
    rest: Expression = ANYTHING
    for digit in reversed(decimals):
        rest = either(concat(_above(digit), ANYTHING), concat(text(digit), rest))
    if decimals:
        rest = concat(text("."), rest)
    for remaining, digit in enumerate(reversed(digits)):
        greater = concat(_above(digit), repeat(_DIGIT, remaining, remaining), ANYTHING)
        rest = either(greater, concat(text(digit), rest))
    return either(longer, rest)


def _above(digit: str) -> Chars:
    return Chars.spanning([(ord(digit) + 1, ord("9") + 1)])
