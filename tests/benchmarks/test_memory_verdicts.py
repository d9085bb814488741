"""The soak and the growth benchmark fail when memory grows."""

import contextlib
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from benchmarks.growth import __main__ as growth
from benchmarks.growth.server import Spent
from benchmarks.memory import MemoryLog
from benchmarks.soak import __main__ as soak
from benchmarks.soak.run import Outcome


@pytest.mark.parametrize(
    ("megabytes", "status"),
    [(lambda at: 400, 0), (lambda at: 300 + 10 * min(at, 15), 0), (lambda at: 400 + at, 1)],
    ids=["steady", "warming up", "leaking"],
)
def test_the_soaks_status(monkeypatch, megabytes, status):
    sizes = []
    process = SimpleNamespace(create_time=lambda: 0, memory_info=lambda: SimpleNamespace(rss=sizes[-1] * 1e6))
    server = SimpleNamespace(processes_titled=lambda title: [process], wait_ready=lambda: None, metric=lambda name: 0)
    log = MemoryLog(server)
    for at in range(100):
        sizes.append(megabytes(at))
        log.sample()
    monkeypatch.setattr(soak, "forerun_serve", lambda *words: contextlib.nullcontext(server))
    monkeypatch.setattr(soak, "soak", lambda *arguments: Outcome(log, Counter()))
    monkeypatch.setattr(sys, "argv", ["soak"])
    assert soak.main() == status


@pytest.mark.parametrize(
    ("only", "mebibytes", "status"),
    [("optional", [15, 150], 0), ("optional", [15, 480], 1), ("many lists", [200], 0), ("many lists", [2000], 1)],
)
def test_the_growth_benchmarks_status(monkeypatch, only, mebibytes, status):
    peaks = iter(mebibytes)
    probe = SimpleNamespace(measure=lambda jobs: (Spent(1, next(peaks) << 20, 0), []))
    monkeypatch.setattr(growth, "start_probe", lambda config: contextlib.nullcontext(probe))
    monkeypatch.setattr(sys, "argv", ["growth", "--only", only])
    assert growth.main() == status
