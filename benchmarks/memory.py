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


class MemoryLog:
    def __init__(self, server: Any) -> None:
        self._server = server
        self._megabytes: defaultdict[str, list[float]] = defaultdict(list)

    def sample(self) -> None:
        for name, title in _TITLES.items():
            with contextlib.suppress(psutil.Error):
                processes = sorted(self._server.processes_titled(title), key=psutil.Process.create_time)
                counted = processes[:1] if title else processes
                self._megabytes[name].append(sum(each.memory_info().rss for each in counted) / 1e6)

    def table(self) -> str:
        rows = ["| MB, the median of each fifth of the run |" + " |" * _PARTS, "| --- " * (_PARTS + 1) + "|"]
        for name, series in self._megabytes.items():
            medians = (f"{np.median(part):,.0f}" for part in np.array_split(series, _PARTS))
            rows.append(f"| {name} | {' | '.join(medians)} |")
        return "\n".join(rows)
