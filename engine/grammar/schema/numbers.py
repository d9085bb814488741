"""Terminals for JSON numbers. One with bounds is written without an exponent, so that its digits can be compared."""

import json
import math
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from itertools import groupby

from engine.grammar.lark import EMPTY, NOTHING, Rules
from engine.grammar.probe import Probe
from engine.grammar.schema.case import Case

_EXACT = 2**53  # from here on a float holds whole numbers only
_WHOLE = "(0|[1-9][0-9]*)"
_EXPONENT = "([eE]([+-]?([0-2]?[0-9]{1,2}|30[0-8])|-3[0-2][0-9]))"  # those of floats
# Rounding to a float never carries a fraction across a bound, as long as floats tell its neighbours apart.
_BEFORE_POINT = "(0|[1-9][0-9]{0,14}|[1-8][0-9]{15})"
_KEYWORDS = ("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_MOST_REMAINDERS = 1000
_LARGEST_STEP = 2**32 // 20  # in units of its last digit; llguidance keeps remainders in 32 bits


class NumberWriter:
    def __init__(self, rules: Rules, probe: Probe) -> None:
        self._rules = rules
        self._probe = probe

    def write(self, case: Case, whole: bool) -> str:
        rules = self._rules
        if not any(case.having(*_KEYWORDS)):
            return rules.regex(f"-?{_WHOLE}" + ("" if whole else rf"(\.[0-9]+)?{_EXPONENT}?"))
        low = _lowest(case.values("minimum"), case.values("exclusiveMinimum"))
        high = _lowest([-v for v in case.values("maximum")], [-v for v in case.values("exclusiveMaximum")])
        high = None if high is None else -high
        steps = [*map(_value, case.values("multipleOf")), *[Fraction(1)] * whole]
        step = reduce(_common_multiple, steps) if steps else None
        if step and (step.numerator > 1 or _units(step) > _MOST_REMAINDERS):
            if _units(step) <= _LARGEST_STEP:
                return self._multiples(step, low, high)
            next(case.having("multipleOf")).waive("multipleOf", "it has too many digits")
            step = Fraction(1) if whole else None
        decimals = rules.regex("[0-9]+") if step is None else self._decimals(step)
        shape = rules.either(rules.regex(_WHOLE), rules.concat(rules.regex(rf"{_BEFORE_POINT}\."), decimals))
        positive = self._between(shape, Fraction(0) if low is None else max(low, Fraction(0)), high)
        negative = self._between(
            shape, Fraction(0) if high is None else max(-high, Fraction(0)), None if low is None else -low
        )
        negative = rules.without(negative, rules.regex(r"0(\.0*)?"))
        return self._probe.settled(rules.either(positive, rules.concat(rules.literal("-"), negative)))

    def _between(self, shape: str, low: Fraction, high: Fraction | None) -> str:
        """Of numbers without a sign, those from `low` to `high`."""
        if high is not None and high < low:
            return NOTHING
        above = self._rules.both(shape, self._rules.regex(_beyond(low, inclusive=True))) if low else shape
        return above if high is None else self._rules.without(above, self._rules.regex(_beyond(high, inclusive=False)))

    def _decimals(self, step: Fraction) -> str:
        """What may follow the point, for a step that divides 1."""
        rules, units = self._rules, _units(step)
        if step == 1:
            return NOTHING
        places = len(_digits(step)[1])
        rests = {0: EMPTY}  # by the remainder of the digits so far, with one more place left at each turn
        for left in range(1, places + 1):
            rests = {
                remainder: rules.either(
                    *(
                        rules.concat(rules.literal(str(d)), rests.get((remainder * 10 + d) % units, NOTHING))
                        for d in range(10)
                    ),
                    EMPTY if left < places and remainder * 10**left % units == 0 else NOTHING,
                )
                for remainder in range(units)
            }
        return rests[0]

    def _multiples(self, step: Fraction, low: Fraction | None, high: Fraction | None) -> str:
        """Remainders are beyond a regular expression of any sensible size, but llguidance has a terminal for them."""
        whole = step.denominator == 1
        reach = _EXACT if whole else 10**14 * step / _units(step)  # its bounds are floats, which must be exact
        first = None if low is None else math.ceil(max(low, -reach) / step) * step
        last = None if high is None else math.floor(min(high, reach) / step) * step
        if (first or 0) > reach or (last or 0) < -reach or (first is not None and last is not None and first > last):
            return NOTHING
        schema: dict[str, object] = {
            "type": "integer" if whole else "number",
            "x-guidance": {"whitespace_flexible": False},
        }
        margin = 0 if whole else step / 2  # it takes 7.50 to lie above 7.5
        bounds = {
            "minimum": None if first is None else first - margin,
            "maximum": None if last is None else last + margin,
        }
        for keyword, value in {"multipleOf": step, **bounds}.items():
            if value is not None:
                schema[keyword] = int(value) if whole else float(value)
        return self._rules.foreign(f"%json {json.dumps(schema)}")


def _value(bound: float) -> Fraction:
    """0.1 as it was written, and not as the float just above it."""
    return Fraction(bound) if abs(bound) >= _EXACT else Fraction(repr(bound))


def _lowest(inclusive: list[float], exclusive: list[float]) -> Fraction | None:
    """The least number allowed. Just above an exclusive bound lies the next float, since clients read floats."""
    above = (_value(b) + 1 if abs(b) >= _EXACT else _value(math.nextafter(b, math.inf)) for b in exclusive)
    return max([*map(_value, inclusive), *above], default=None)


def _common_multiple(one: Fraction, other: Fraction) -> Fraction:
    return Fraction(math.lcm(one.numerator, other.numerator), math.gcd(one.denominator, other.denominator))


def _digits(number: Fraction) -> tuple[str, str]:
    """Those before and after the point, of a number without a sign whose decimals end."""
    places = next(places for places in range(400) if 10**places % number.denominator == 0)
    whole, _, decimals = f"{Decimal(f'{int(number * 10**places)}e-{places}'):f}".partition(".")
    return whole, decimals


def _units(step: Fraction) -> int:
    return int("".join(_digits(step)))


def _beyond(bound: Fraction, inclusive: bool) -> str:
    """A regular expression for numbers above `bound`. It is right only about well-formed ones without a sign."""
    whole, decimals = _digits(bound)
    options = [f"[0-9]{{{len(whole) + 1}}}"]
    for index, digit in enumerate(whole):
        if digit != "9":
            options.append(f"{whole[:index]}[{int(digit) + 1}-9][0-9]{{{len(whole) - index - 1}}}")
    same = rf"{whole}\."
    for digit, run in groupby(decimals):
        count = len(list(run))
        if digit != "9":
            options.append(f"{same}{digit}{{0,{count - 1}}}[{int(digit) + 1}-9]")
        same += f"{digit}{{{count}}}"
    options.append(f"{same}0*[1-9]" if not inclusive else same if decimals else whole)
    return f"({'|'.join(options)})[0-9.]*"
