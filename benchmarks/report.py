"""A benchmark's results as JSON, as Markdown and as a chart."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.results import Results, Verdict
from benchmarks.servers import Footprint
from deployments.cli.bench import chart


@dataclass
class Report:
    folder: Path
    title: str
    footprints: Mapping[str, Footprint]
    facts: dict[str, str]
    results: list[Results] = field(default_factory=list)

    def add_bandwidth(self) -> None:
        readings = [each / 1e9 for results in self.results for own in results.bandwidths.values() for each in own]
        if readings:
            self.facts["memory bandwidth"] = (
                f"{median(readings):.1f} GB/s (from {min(readings):.0f} to {max(readings):.0f})"
            )

    def add_streaming(self, title: str, lane: str, weight_bytes: float) -> None:
        """How near a lane's plain decoding comes to the bandwidth, as it was read after each of its own turns."""
        for results in self.results:
            if results.row.title == title and lane in results.standings():
                turns = zip(map(results.row.figure.of, results.runs[lane]), results.bandwidths[lane], strict=True)
                shares = [speed * weight_bytes / bandwidth for speed, bandwidth in turns if speed]
                self.facts[f"{title} reads"] = (
                    f"{weight_bytes / 1e6:,.0f} MB a token, at {median(shares):.0%} of the bandwidth "
                    f"(from {min(shares):.0%} to {max(shares):.0%}; goal: 85%)"
                )

    def save(self) -> None:
        rows = [
            {
                "title": results.row.title,
                "unit": results.row.figure.unit,
                "verdicts": results.verdicts(),
                "standings": results.standings(),
                "runs": results.runs,
            }
            for results in self.results
        ]
        data = {"title": self.title, "facts": self.facts, "servers": self.footprints, "rows": rows}
        (self.folder / "results.json").write_text(json.dumps(data, indent=1, default=asdict) + "\n")
        (self.folder / "results.md").write_text(self.markdown(), encoding="utf-8")

    def draw(self) -> None:
        panels = {
            f"{results.row.title}: {results.row.figure.unit}": {name: lane.speed for name, lane in standings.items()}
            for results in self.results
            if (standings := results.standings())
        }
        if panels:
            chart.draw(panels, self.title, self.folder / "results.png")

    def markdown(self) -> str:
        sections = [
            f"# {self.title}",
            "\n".join(f"- {name}: {fact}" for name, fact in self.facts.items()),
            _table(
                ["row", "lane", "against", "ratio", "by wave", "goal", "end to end", "same answers"],
                ([row.row.title, *_verdict_cells(verdict)] for row in self.results for verdict in row.verdicts()),
            ),
            _table(
                ["row", "lane", "waves", "tokens/s", "first token, s", "end to end, s"],
                (
                    [
                        row.row.title,
                        name,
                        str(lane.waves),
                        f"{lane.speed:.1f}",
                        f"{lane.first_token:.2f}",
                        f"{lane.seconds:.2f}",
                    ]
                    for row in self.results
                    for name, lane in row.standings().items()
                ),
            ),
            _table(
                ["server", "ready, s", "peak memory of its largest process, MB"],
                (
                    [name, f"{use.ready_seconds:.1f}", f"{use.peak_bytes / 1e6:.0f}"]
                    for name, use in self.footprints.items()
                ),
            ),
            *(f"Failed in {row.row.title}, {error}" for row in self.results for error in dict.fromkeys(row.errors)),
        ]
        return "\n\n".join(sections) + "\n"


def _verdict_cells(verdict: Verdict) -> list[str]:
    goal = f"{verdict.goal}×, {'met' if verdict.ratio >= verdict.goal else 'missed'}"
    identical = {True: "yes", False: "NO", None: ""}[verdict.identical]
    ratio = f"{verdict.ratio:.2f}×", "{:.2f} to {:.2f}".format(*verdict.spread)
    return [verdict.lane, verdict.against, *ratio, goal, f"{verdict.end_to_end_ratio:.2f}×", identical]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
