"""Writes regular languages as rules, in the shapes whose masks xgrammar fills quickly.

It works out in advance the tokens that end inside a rule, and tries the others at every step. A rule for each state of
an automaton leaves it almost none to try, and so does a counted set if it is written as a negated one. A counted rule
of one character leaves it all of them, which is why a counted set in a JSON string does without escapes.
"""

import json
import math
from collections.abc import Sequence

from engine.grammar.ebnf import Rules, Unenforceable, counted, literal
from engine.grammar.regular.automaton import State, explore, is_empty
from engine.grammar.regular.expression import (
    ANY_CHARACTER,
    ANYTHING,
    CODE_POINTS,
    Chars,
    Concat,
    Either,
    Expression,
    Repeat,
    both,
    complement,
    repeat,
)
from engine.grammar.regular.lengths import fit, is_plain, length_range

# A wide state takes about 7 ms and 20 KB to compile for 50,000 tokens.
FEW_WIDE_STATES = 24
MOST_WIDE_STATES = 256

_NEEDS_ESCAPE = Chars(((0, 0x20),)) | Chars.of('"\\')
_SHORT_ESCAPES = Chars.of('"\\\b\f\n\r\t')


class RegularWriter:
    """With `quoted`, texts are written as JSON strings. Each character then has one spelling."""

    def __init__(self, rules: Rules, quoted: bool) -> None:
        self._rules = rules
        self._quoted = quoted
        self._delimiter = literal('"' if quoted else "")
        self._written: dict[tuple[frozenset[Expression], int, float], str] = {}

    def write(self, conditions: Sequence[Expression], low: int = 0, high: float = math.inf) -> str:
        """A rule for texts of `low` to `high` characters that meet all the conditions."""
        key = frozenset(conditions), low, high
        if key not in self._written:
            self._written[key] = self._rules.add(f"{self._delimiter} {self._body(conditions, low, high)}")
        return self._written[key]

    def _body(self, conditions: Sequence[Expression], low: int, high: float) -> str:
        ranges = [length_range(condition) for condition in conditions]
        implied = any(low <= shortest and longest <= high for shortest, longest in ranges)
        exact = both(*conditions, ANYTHING if implied else repeat(ANY_CHARACTER, low, high))
        if states := explore(exact, FEW_WIDE_STATES):
            return self._automaton(states)
        strictest = _strictest(conditions)
        fitted = None if strictest is None else fit(strictest, low, high)
        if (fitted is None or _repeats_a_group(fitted)) and (states := explore(exact, MOST_WIDE_STATES)):
            return self._automaton(states)
        if fitted is None:
            raise Unenforceable("the grammar for it would be too large")
        return f"{self._plain(fitted)} {self._delimiter}"

    def _automaton(self, states: list[State]) -> str:
        names = [self._rules.reserve() for _ in states]
        for name, state in zip(names, states, strict=True):
            moves = [f"{way} {names[to]}" for to, chars in state.moves.items() for way in self._spellings(chars)]
            self._rules.define(name, [*moves, self._delimiter] if state.final else moves)
        return names[0]

    def _plain(self, expression: Expression) -> str:
        match expression:
            case Chars():
                ways = self._spellings(expression)
                return ways[0] if len(ways) == 1 else self._rules.add(*ways)
            case Concat(items):
                return " ".join(map(self._plain, items)) or '""'
            case Either(options):
                return self._rules.add(*map(self._plain, options))
            case Repeat(Chars() as chars, low, high) if not self._quoted or chars & ~_NEEDS_ESCAPE:
                return counted(_set(chars & ~_NEEDS_ESCAPE if self._quoted else chars, negated=True), low, high)
            case Repeat(item, low, high):
                return counted(self._rules.add(self._plain(item)), low, high)
        raise TypeError(f"{expression} is not plain")

    def _spellings(self, chars: Chars) -> list[str]:
        """The ways to write one of these characters, the unescaped one first."""
        if not self._quoted:
            return [_set(chars)] if chars else []
        raw, short = chars & ~_NEEDS_ESCAPE, chars & _SHORT_ESCAPES
        ways = [_set(raw)] if raw else []
        if short:
            ways.append(r'"\\" ' + _set(Chars.of("".join(json.dumps(chr(code))[2] for code in short))))
        return ways or [literal(json.dumps(chr(code))[1:-1]) for code in chars]


def _strictest(conditions: Sequence[Expression]) -> Expression | None:
    """A plain condition that implies the others, as a format often implies the pattern beside it."""
    for candidate in filter(is_plain, conditions or [ANYTHING]):
        if all(other == candidate or is_empty(both(candidate, complement(other))) for other in conditions):
            return candidate
    return None


def _repeats_a_group(expression: Expression) -> bool:
    if isinstance(expression, Concat | Either):
        return any(map(_repeats_a_group, expression.items))
    return isinstance(expression, Repeat) and not isinstance(expression.item, Chars)


def _set(chars: Chars, negated: bool = False) -> str:
    negated = (negated or CODE_POINTS - 1 in chars) and chars != ANY_CHARACTER
    ranges = (~chars if negated else chars).ranges
    return f"[{'^' * negated}" + "".join(f"\\U{start:08x}-\\U{end - 1:08x}" for start, end in ranges) + "]"
