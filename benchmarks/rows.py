"""What a benchmark compares: rows of lanes that take turns on the same prompts, and the ratios they should reach."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from statistics import median
from typing import Any, NamedTuple

from benchmarks.servers import Setting
from deployments.cli.bench.traffic import Run
from deployments.cli.bench.workloads import WORKLOADS, Episode

STREAMS = 16


class Figure(NamedTuple):
    """A speed, so more is better. None where a run cannot tell."""

    unit: str
    of: Callable[[Run], float | None]


def _decoding(run: Run) -> float | None:
    rates = [timing.decoding_rate for timing in run.timings if timing.decoding_rate]
    return median(rates) if rates else None


DECODING = Figure("tokens/s a stream, after the first token", _decoding)
THROUGHPUT = Figure("tokens/s in all, prompts' time included", lambda run: run.throughput)
PROMPTS = Figure("prompt tokens/s", lambda run: sum(timing.prompt_tokens for timing in run.timings) / run.seconds)


@dataclass(frozen=True)
class Lane:
    name: str
    server: Setting
    fields: Mapping[str, Any] = field(default_factory=dict)  # set in each request; None drops one
    streams: int | None = None  # send only this many of each wave
    predicts: bool = False  # keep the requests' `prediction`

    def adapt(self, wave: Sequence[Episode]) -> list[Episode]:
        fields = self.fields if self.predicts else {**self.fields, "prediction": None}
        return [episode.with_fields(fields) for episode in wave[: self.streams]]


@dataclass(frozen=True)
class Goal:
    """`lane` should be `ratio` times as fast as the fastest of `against`."""

    lane: Lane
    against: Sequence[Lane]
    ratio: float
    exact: bool = False  # and give the same answers


@dataclass(frozen=True)
class Row:
    title: str
    waves: Sequence[Sequence[Episode]]  # the episodes of a wave are sent at once
    figure: Figure
    goals: Sequence[Goal]

    @property
    def lanes(self) -> list[Lane]:
        named = {lane.name: lane for goal in self.goals for lane in (goal.lane, *goal.against)}
        return list(named.values())

    def is_rival(self, lane: Lane) -> bool:
        """Whether the lane matters only if it is the fastest of several."""
        return not any(goal.lane == lane or list(goal.against) == [lane] for goal in self.goals)


@dataclass(frozen=True)
class Prompts:
    """Which of a workload's prompts to use: from `first` on, or the last ones."""

    waves: int
    first: int | None = None

    def of(self, workload: str, streams: int = 1, **fields: Any) -> list[list[Episode]]:
        episodes, count = WORKLOADS[workload](), self.waves * streams
        first = -count % len(episodes) if self.first is None else self.first
        chosen = [
            episode.with_fields({"temperature": 0, "seed": seed, **fields})
            for seed, episode in enumerate(islice(cycle(episodes), first, first + count))
        ]
        return [chosen[start : start + streams] for start in range(0, count, streams)]
