"""How often guesses turn out right, by proposer and confidence."""

from collections.abc import Hashable


class Acceptance:
    """Running rates that start from a prior and forget slowly. One request's rates start from the worker's."""

    def __init__(self, parent: "Acceptance | None" = None) -> None:
        self._parent = parent
        self._prior_weight, self._retention = (10.0, 0.98) if parent else (4.0, 0.99)
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def chance(self, label: Hashable, prior: float) -> float:
        if self._parent:
            prior = self._parent.chance(label, prior)
        right, tried = self._counts.get(label, (0.0, 0.0))
        return (right + self._prior_weight * prior) / (tried + self._prior_weight)

    def record(self, label: Hashable, was_right: bool) -> None:
        right, tried = self._counts.get(label, (0.0, 0.0))
        self._counts[label] = right * self._retention + was_right, tried * self._retention + 1
        if self._parent:
            self._parent.record(label, was_right)
