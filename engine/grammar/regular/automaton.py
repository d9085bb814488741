"""The deterministic automaton of an expression."""

from collections import defaultdict
from typing import NamedTuple

from engine.grammar.regular.expression import (
    ANY_CHARACTER,
    NOTHING,
    Chars,
    Expression,
    derive,
    leading_sets,
    matches_empty,
)

MAX_STATES = 4000
_LETTERS = Chars.of("abcdefghijklmnopqrstuvwxyz")


class State(NamedTuple):
    final: bool
    moves: dict[int, Chars]  # by the number of the next state


def explore(expression: Expression, max_wide: float = MAX_STATES) -> list[State] | None:
    """The states, the first one first, or None if there are too many. Some may be dead ends.

    A state is *wide* if it takes most letters, and so much of a vocabulary. Only those are costly to compile.
    """
    numbers = {expression: 0}
    queue = [expression]
    states: list[State] = []
    partitions: dict[frozenset[Chars], list[Chars]] = {}
    for current in queue:
        sets = frozenset(leading_sets(current))
        if sets not in partitions:
            partitions[sets] = _partition(sets)
        moves: dict[int, Chars] = defaultdict(lambda: NOTHING)
        for chars in partitions[sets]:
            following = derive(current, chars.ranges[0][0])
            if following == NOTHING:
                continue
            if following not in numbers:
                numbers[following] = len(queue)
                queue.append(following)
            moves[numbers[following]] |= chars
        states.append(State(matches_empty(current), dict(moves)))
        max_wide -= sum(code in chars for chars in moves.values() for code in _LETTERS) > 13
        if max_wide < 0 or len(queue) > MAX_STATES:
            return None
    return states


def is_empty(expression: Expression) -> bool:
    """True only if it is certain that the expression matches nothing."""
    states = explore(expression)
    return states is not None and not any(state.final for state in states)


def _partition(sets: frozenset[Chars]) -> list[Chars]:
    parts = [ANY_CHARACTER]
    for chars in sets:
        parts = [piece for part in parts for piece in (part & chars, part & ~chars) if piece]
    return parts
