"""Regular expressions with intersection and complement, and their derivatives (Brzozowski's construction).

Build them with the functions here, which simplify enough that an expression has finitely many derivatives.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

CODE_POINTS = 0x110000


@dataclass(frozen=True)
class Chars:
    """One character of a set."""

    ranges: tuple[tuple[int, int], ...]  # half-open, in order, and not touching

    @classmethod
    def spanning(cls, ranges: Iterable[tuple[int, int]]) -> Chars:
        merged: list[tuple[int, int]] = []
        for start, end in sorted(ranges):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            elif start < end:
                merged.append((start, end))
        return cls(tuple(merged))

    @classmethod
    def of(cls, characters: str) -> Chars:
        return cls.spanning((ord(character), ord(character) + 1) for character in characters)

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def __contains__(self, code: int) -> bool:
        return any(start <= code < end for start, end in self.ranges)

    def __iter__(self) -> Iterator[int]:
        return (code for start, end in self.ranges for code in range(start, end))

    def __or__(self, other: Chars) -> Chars:
        return Chars.spanning(self.ranges + other.ranges)

    def __and__(self, other: Chars) -> Chars:
        return ~(~self | ~other)

    def __invert__(self) -> Chars:
        edges = [0, *(edge for span in self.ranges for edge in span), CODE_POINTS]
        return Chars.spanning(zip(edges[::2], edges[1::2], strict=True))


@dataclass(frozen=True)
class Concat:
    items: tuple[Expression, ...]


@dataclass(frozen=True)
class Repeat:
    item: Expression
    low: int
    high: float


@dataclass(frozen=True)
class Either:
    items: frozenset[Expression]


@dataclass(frozen=True)
class Both:
    items: frozenset[Expression]


@dataclass(frozen=True)
class Not:
    item: Expression


@dataclass(frozen=True)
class Multiple:
    """Digits that, written after those of `remainder`, make a multiple of `divisor`."""

    divisor: int
    remainder: int = 0


Expression = Chars | Concat | Repeat | Either | Both | Not | Multiple

NOTHING = Chars(())
EMPTY = Concat(())
ANY_CHARACTER = ~NOTHING
ANYTHING = Repeat(ANY_CHARACTER, 0, math.inf)
_DIGITS = tuple(map(Chars.of, "0123456789"))


def text(characters: str) -> Expression:
    return concat(*map(Chars.of, characters))


def concat(*items: Expression) -> Expression:
    flat = tuple(part for item in items for part in (item.items if isinstance(item, Concat) else [item]))
    if NOTHING in items:
        return NOTHING
    return flat[0] if len(flat) == 1 else Concat(flat)


def repeat(item: Expression, low: int, high: float) -> Expression:
    if low > high or item == NOTHING:
        return NOTHING if low else EMPTY
    if high == 0 or item == EMPTY:
        return EMPTY
    return item if low == high == 1 else Repeat(item, low, high)


def either(*items: Expression) -> Expression:
    flat = {part for item in items for part in (item.items if isinstance(item, Either) else [item])} - {NOTHING}
    if ANYTHING in flat:
        return ANYTHING
    return Either(frozenset(flat)) if len(flat) > 1 else next(iter(flat), NOTHING)


def both(*items: Expression) -> Expression:
    flat = {part for item in items for part in (item.items if isinstance(item, Both) else [item])} - {ANYTHING}
    if NOTHING in flat:
        return NOTHING
    if EMPTY in flat:
        return EMPTY if all(map(matches_empty, flat)) else NOTHING
    return Both(frozenset(flat)) if len(flat) > 1 else next(iter(flat), ANYTHING)


def complement(item: Expression) -> Expression:
    if item in (NOTHING, ANYTHING):
        return ANYTHING if item == NOTHING else NOTHING
    return item.item if isinstance(item, Not) else Not(item)


def matches_empty(expression: Expression) -> bool:
    match expression:
        case Chars():
            return False
        case Concat(items) | Both(items):
            return all(map(matches_empty, items))
        case Either(items):
            return any(map(matches_empty, items))
        case Repeat(item, low):
            return low == 0 or matches_empty(item)
        case Not(item):
            return not matches_empty(item)
        case Multiple(_, remainder):
            return remainder == 0


def leading_sets(expression: Expression) -> Iterator[Chars]:
    """Characters that these sets do not tell apart have the same derivative."""
    match expression:
        case Chars():
            yield expression
        case Concat(items) | Either(items) | Both(items):
            for item in items:
                yield from leading_sets(item)
                if isinstance(expression, Concat) and not matches_empty(item):
                    break
        case Repeat(item) | Not(item):
            yield from leading_sets(item)
        case Multiple():
            yield from _DIGITS


def derive(expression: Expression, code: int) -> Expression:
    """What may follow the character `code`."""
    match expression:
        case Chars():
            return EMPTY if code in expression else NOTHING
        case Concat(items):
            options = []
            for index, item in enumerate(items):
                options.append(concat(derive(item, code), Concat(items[index + 1 :])))
                if not matches_empty(item):
                    break
            return either(*options)
        case Repeat(item, low, high):
            return concat(derive(item, code), repeat(item, max(low - 1, 0), high - 1))
        case Either(branches):
            return either(*(derive(item, code) for item in branches))
        case Both(conditions):
            return both(*(derive(item, code) for item in conditions))
        case Not(item):
            return complement(derive(item, code))
        case Multiple(divisor, remainder):
            digit = code - ord("0")
            return Multiple(divisor, (remainder * 10 + digit) % divisor) if 0 <= digit <= 9 else NOTHING
