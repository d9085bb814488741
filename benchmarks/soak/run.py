"""Runs a soak against a live server of two replicas or more."""

import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from benchmarks.memory import MemoryLog
from benchmarks.soak.clients import Client
from test_support.server import total, wait_until

CLIENTS = 8


@dataclass
class Outcome:
    memory: MemoryLog
    visits: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    kills: int = 0


def soak(server: Any, mix: Sequence[tuple[Client, float]], seconds: float, kill_every: float) -> Outcome:
    """The youngest worker dies each time, so that the other replica lives long enough to show a leak."""
    outcome, done = Outcome(MemoryLog(server)), threading.Event()

    def visit_until_done(number: int) -> Counter[str]:
        rng, visits = random.Random(number), Counter[str]()
        while not done.is_set():
            ((client, _),) = rng.choices(mix, [weight for _, weight in mix])
            try:
                client(server.http, random.Random(rng.random()))
                visits[client.__name__] += 1
            except Exception as error:
                outcome.failures.append(f"{client.__name__}: {error!r}")
                print(outcome.failures[-1], file=sys.stderr)
        return visits

    began = time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as pool:
        runs = [pool.submit(visit_until_done, number) for number in range(CLIENTS)]
        try:
            while (elapsed := time.monotonic() - began) < seconds:
                time.sleep(2)
                outcome.memory.sample()
                if elapsed > (outcome.kills + 0.5) * kill_every:
                    max(server.processes_titled("WorkerActor"), key=lambda worker: worker.create_time()).kill()
                    outcome.kills += 1
        finally:
            done.set()
    outcome.visits = sum((run.result() for run in runs), Counter())
    try:
        wait_until(lambda: _is_empty(server.samples()), 30)
    except AssertionError:
        outcome.failures.append("Blocks or requests are still held, half a minute after the last client left.")
    return outcome


def _is_empty(samples: list[Any]) -> bool:
    gauges = "kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"
    return bool(samples) and not any(total(samples, name) for name in gauges)
