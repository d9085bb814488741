"""How often guesses turn out right, by proposer and confidence."""

from bisect import bisect
from collections.abc import Hashable

_GRADES = (0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.4, 0.55, 0.7, 0.82, 0.9, 0.95, 0.98, 0.995)
_SUREST = 0.9995
_LEAST_SHARE = 0.02  # of its prior, which a guess keeps however often its like has failed
_NOTHING = 0.0, 0.0


def grade(chance: float) -> int:
    """A label for chances that are close enough to share one correction."""
    return bisect(_GRADES, chance)


class Acceptance:
    """Corrects priors by their running error, and forgets slowly. One request's errors start from the worker's."""

    def __init__(self, parent: "Acceptance | None" = None) -> None:
        self._parent = parent
        self._weight, self._memory = (10.0, 50.0) if parent else (4.0, 100.0)  # in guesses
        self._errors: dict[Hashable, tuple[float, float]] = {}  # their sum and their number

    def chance(self, label: Hashable, prior: float) -> float:
        return min(max(prior + self._error(label, _rarity(prior)), _LEAST_SHARE * prior), _SUREST)

    def record(self, label: Hashable, prior: float, was_right: bool) -> None:
        total, count = self._errors.get(label, _NOTHING)
        retention = 1 - 1 / (self._memory * _rarity(prior))
        self._errors[label] = total * retention + was_right - prior, count * retention + 1
        if self._parent:
            self._parent.record(label, prior, was_right)

    def _error(self, label: Hashable, rarity: float) -> float:
        total, count = self._errors.get(label, _NOTHING)
        weight = self._weight * rarity
        if self._parent:
            total += weight * self._parent._error(label, rarity)
        return total / (count + weight)


def _rarity(prior: float) -> float:
    """It takes this many times more guesses to measure a small chance."""
    return 1.0 if prior > 0.4 else 0.41 / (prior + 0.01)
