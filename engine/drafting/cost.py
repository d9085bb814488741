"""What a forward pass costs on this machine, learnt from the passes that ran."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_KNOTS = (1, 4, 8, 16, 32, 64)
# Each term's pull toward zero. It is strongest for the first rows, so that a cost seen only in large passes is
# blamed on large passes: what has not been measured looks cheap, gets tried, and so gets measured.
_SHRINKAGE = np.array([1e-6, 0.1, 0.05, 0.025, 0.012, 0.006, 0.003, 1e4, 1e6])
# With experts, a row costs more until the rows before it have touched most of them: these terms end at their knots.
_EXPERT_KNOTS = (2, 4, 8, 16, 32)
_EXPERT_SHRINKAGE = np.array([0.02, 0.03, 0.05, 0.1, 0.2])
_RETENTION = 0.995
_NODE_RETENTION = 0.9
_SURPRISE = 0.15  # a prediction this far off refits at once
_REFIT_EVERY = 16
_PAIRS = len(_SHRINKAGE) - 1  # that term's place


class Work(NamedTuple):
    rows: int = 0
    context: int = 0  # cached tokens read, once for each request
    pairs: int = 0  # of a row and a token that it attends to

    @classmethod
    def of(cls, spans: Iterable[tuple[int, int]]) -> "Work":
        """From each request's first position and number of rows."""
        rows = context = pairs = 0
        for start, count in spans:
            rows += count
            context += start
            pairs += count * (start + count // 2)
        return cls(rows, context, pairs)


class NodeCost:
    """The host's time to grow a draft by a node. Where passes are quick, that is most of what its row costs."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._nodes = 0.0

    def record(self, nodes: int, seconds: float) -> None:
        """Roots count as nodes."""
        self._nodes = self._nodes * _NODE_RETENTION + nodes
        self.seconds += (seconds - nodes * self.seconds) / self._nodes

    def fade(self) -> None:
        """After a step that could have drafted and did not. Otherwise one stall might price all rows out for good."""
        self.seconds *= _NODE_RETENTION
        self._nodes *= _NODE_RETENTION


class CostModel:
    """Seconds as a constant, a convex function of the rows, and attention's two terms; with experts, a concave one too.

    Fitted by non-negative least squares on relative error, which also keeps one stalled pass from counting much.
    """

    def __init__(self, experts: bool = False) -> None:
        self._expert_knots = _EXPERT_KNOTS if experts else ()
        self._shrinkage = np.append(_SHRINKAGE, _EXPERT_SHRINKAGE[: len(self._expert_knots)])
        terms = len(self._shrinkage)
        self._gram = np.zeros((terms, terms))
        self._moments = np.zeros(terms)
        self._weight = 0.0
        self._unfitted = 0
        self._fewest_rows = math.inf
        self._coefficients = [0.0] * terms

    def seconds(self, work: Work) -> float:
        fitted = sum(c * term for c, term in zip(self._coefficients, self._terms(work), strict=True))
        return fitted * min(1.0, work.rows / self._fewest_rows)  # smaller passes than any so far look cheap too

    def row_seconds(self, rows: int, context: int) -> float:
        """The cost of one row more than `rows`, for a request with this much context."""
        slopes = zip(_KNOTS, self._coefficients[1:], strict=False)
        seconds = sum(slope for knot, slope in slopes if rows >= knot) + self._coefficients[_PAIRS] * context
        for knot, slope in zip(self._expert_knots, self._coefficients[_PAIRS + 1 :], strict=True):
            seconds += slope * (rows < knot)
        return seconds

    def record(self, work: Work, seconds: float) -> None:
        if seconds <= 0:
            return
        self._fewest_rows = min(self._fewest_rows, work.rows)
        scaled = np.array(self._terms(work)) / seconds
        self._gram = self._gram * _RETENTION + np.outer(scaled, scaled)
        self._moments = self._moments * _RETENTION + scaled
        self._weight = self._weight * _RETENTION + 1
        self._unfitted += 1
        if self._unfitted >= _REFIT_EVERY or abs(self.seconds(work) - seconds) > _SURPRISE * seconds:
            self._fit()

    def _fit(self) -> None:
        gram = self._gram + np.diag(self._shrinkage * self._gram[0, 0] / self._weight)
        scale = np.sqrt(np.diag(gram))
        gram, moments = gram / np.outer(scale, scale), self._moments / scale
        kept = np.arange(len(scale))
        while (solution := np.linalg.solve(gram[np.ix_(kept, kept)], moments[kept])).min() < 0:
            kept = np.delete(kept, solution.argmin())
        coefficients = np.zeros(len(scale))
        coefficients[kept] = solution / scale[kept]
        self._coefficients = coefficients.tolist()
        self._unfitted = 0

    def _terms(self, work: Work) -> list[int]:
        touching = (max(0, min(work.rows, knot) - 1) for knot in self._expert_knots)
        return [1, *(max(0, work.rows - knot) for knot in _KNOTS), work.context, work.pairs, *touching]
