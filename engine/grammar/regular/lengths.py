"""Holds an expression to a range of lengths by tightening its repetitions, where an automaton would be too large."""

import bisect
import math
from collections.abc import Callable

from engine.grammar.regular.expression import Chars, Concat, Either, Expression, Repeat, concat, either, repeat


def is_plain(expression: Expression) -> bool:
    """Whether it is made of sets, sequences, choices and repetitions alone, as EBNF is."""
    match expression:
        case Concat(items) | Either(items):
            return all(map(is_plain, items))
        case Repeat(item):
            return is_plain(item)
    return isinstance(expression, Chars)


def length_range(expression: Expression) -> tuple[float, float]:
    """No text that matches is shorter than the first, or longer than the second."""
    match expression:
        case Chars():
            return 1, 1
        case Concat(items):
            ranges = [length_range(item) for item in items]
            return sum(low for low, _ in ranges), sum(high for _, high in ranges)
        case Either(options):
            lows, highs = zip(*map(length_range, options), strict=True)
            return min(lows), max(highs)
        case Repeat(item, low, high):
            shortest, longest = length_range(item)
            return low * shortest, high * longest
    return 0, math.inf


def fit(expression: Expression, low: int, high: float) -> Expression | None:
    """A plain expression, narrowed until all its texts have such a length. Exact if it has one repeated set."""
    lengthened = _lengthen(expression, low)
    if length_range(lengthened)[1] > high:
        caps = range(int(high) + 1)
        cap = bisect.bisect_right(caps, high, key=lambda cap: length_range(_capped(lengthened, cap))[1]) - 1
        lengthened = _capped(lengthened, max(cap, 0))
    shortest, longest = length_range(lengthened)
    return lengthened if low <= shortest and longest <= high else None


def _lengthen(expression: Expression, low: int) -> Expression:
    """Raises the least count of the last repetition that can make up what is missing."""
    missing = low - length_range(expression)[0]
    items: list[Expression] = list(expression.items) if isinstance(expression, Concat) else [expression]
    for index, item in reversed(list(enumerate(items))):
        if missing > 0 and isinstance(item, Repeat) and (unit := length_range(item.item)[0]):
            more = int(min(math.ceil(missing / unit), item.high - item.low))
            items[index] = repeat(item.item, item.low + more, item.high)
            missing -= more * unit
    return concat(*items)


def _capped(expression: Expression, cap: int) -> Expression:
    """No set repeats more than `cap` times beyond its least count. Groups multiply lengths, so they get fewer."""
    match expression:
        case Concat(items) | Either(items):
            join: Callable[..., Expression] = concat if isinstance(expression, Concat) else either
            return join(*(_capped(item, cap) for item in items))
        case Repeat(item, low, high):
            spare = cap if isinstance(item, Chars) else cap.bit_length()
            return repeat(_capped(item, cap), low, min(high, low + spare))
    return expression
