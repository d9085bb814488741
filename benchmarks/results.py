"""The runs of one row, and what they say about its goals."""

from dataclasses import dataclass
from statistics import median

from benchmarks.rows import Goal, Lane, Row
from deployments.cli.bench.summary import Acceptance, compare
from deployments.cli.bench.traffic import Run

# After its first wave, a rival runs no more if it is slower than this share of the fastest, or not among so many.
OUTPACED = 0.7
KEPT_RIVALS = 2


@dataclass(frozen=True)
class Standing:
    """A lane's medians."""

    waves: int
    speed: float
    seconds: float
    first_token: float


@dataclass(frozen=True)
class Verdict:
    lane: str
    against: str
    ratio: float
    spread: tuple[float, float]  # the least and the greatest ratio of one wave
    end_to_end_ratio: float
    goal: float
    identical: bool | None
    by_proposer: dict[str, Acceptance]


class Results:
    def __init__(self, row: Row) -> None:
        self.row = row
        self.runs: dict[str, list[Run]] = {lane.name: [] for lane in row.lanes}
        self.bandwidths: dict[str, list[float]] = {lane.name: [] for lane in row.lanes}  # read after each run

    @property
    def errors(self) -> list[str]:
        return [f"{name}: {error}" for name, runs in self.runs.items() for run in runs for error in run.errors]

    def standings(self) -> dict[str, Standing]:
        """Of the lanes that have run, and never failed."""
        standings = {}
        for name, runs in self.runs.items():
            if any(run.errors for run in runs):
                continue
            if speeds := [speed for run in runs if (speed := self.row.figure.of(run))]:
                seconds = median(run.seconds for run in runs)
                first_token = median(timing.first_token for run in runs for timing in run.timings)
                standings[name] = Standing(len(runs), median(speeds), seconds, first_token)
        return standings

    def outpaced(self) -> list[Lane]:
        standings = self.standings()
        rivals = {lane.name for goal in self.row.goals if len(goal.against) > 1 for lane in goal.against}
        speeds = {name: standing.speed for name, standing in standings.items() if name in rivals}
        leaders = sorted(speeds, key=speeds.__getitem__)[-KEPT_RIVALS:]
        behind = {name for name in speeds if name not in leaders or speeds[name] < OUTPACED * speeds[leaders[-1]]}
        return [lane for lane in self.row.lanes if lane.name in behind and self.row.is_rival(lane)]

    def verdicts(self) -> list[Verdict]:
        standings = self.standings()
        return [verdict for goal in self.row.goals if (verdict := self._verdict(goal, standings))]

    def _verdict(self, goal: Goal, standings: dict[str, Standing]) -> Verdict | None:
        """Only lanes that ran the same waves are compared."""
        ours = standings.get(goal.lane.name)
        if ours is None:
            return None
        level = [
            lane.name for lane in goal.against if lane.name in standings and standings[lane.name].waves == ours.waves
        ]
        if not level:
            return None
        best = max(level, key=lambda name: standings[name].speed)
        gain = compare(self._joined(goal.lane.name), self._joined(best)) if goal.exact else None
        speeds = (map(self.row.figure.of, self.runs[name]) for name in (goal.lane.name, best))
        ratios = [own / other for own, other in zip(*speeds, strict=True) if own and other]
        if not ratios:
            return None
        return Verdict(
            lane=goal.lane.name,
            against=best,
            ratio=ours.speed / standings[best].speed,
            spread=(min(ratios), max(ratios)),
            end_to_end_ratio=standings[best].seconds / ours.seconds,
            goal=goal.ratio,
            identical=gain.identical == gain.compared if gain else None,
            by_proposer=gain.by_proposer if gain else {},
        )

    def _joined(self, name: str) -> Run:
        return Run([episode for run in self.runs[name] for episode in run.episodes])
