"""The resident memory of a live server's processes, over time."""

import contextlib
from collections import defaultdict
from typing import Any

import numpy as np
import psutil

_TITLES = {
    "router": ":Router",
    "oldest scheduler": ":Scheduler",
    "oldest worker": "WorkerActor",
    "Serve's controller": "ServeController",
    "all processes": "",
}
_PARTS = 5
_TOLERATED_SHARE = 0.1  # of a process's size, for caches that fill and heap that is not given back


class MemoryLog:
    def __init__(self, server: Any) -> None:
        self._server = server
        self._megabytes: defaultdict[str, list[float]] = defaultdict(list)

    def sample(self) -> None:
        for name, title in _TITLES.items():
            with contextlib.suppress(psutil.Error):
                processes = sorted(self._server.processes_titled(title), key=lambda each: each.create_time())
                counted = processes[:1] if title else processes
                self._megabytes[name].append(sum(each.memory_info().rss for each in counted) / 1e6)

    def leaks(self) -> list[str]:
        """The first fifth is for warming up."""
        parts = {name: _medians(series) for name, series in self._megabytes.items()}
        return [
            f"Memory grew: {name} went from {warm:,.0f} to {last:,.0f} MB."
            for name, (_, warm, *_, last) in parts.items()
            if last > warm * (1 + _TOLERATED_SHARE)
        ]

    def table(self) -> str:
        rows = ["| MB, the median of each fifth of the run |" + " |" * _PARTS, "| --- " * (_PARTS + 1) + "|"]
        for name, series in self._megabytes.items():
            medians = (f"{megabytes:,.0f}" for megabytes in _medians(series))
            rows.append(f"| {name} | {' | '.join(medians)} |")
        return "\n".join(rows)


def _medians(series: list[float]) -> list[float]:
    return [float(np.median(part)) for part in np.array_split(series, _PARTS)]
