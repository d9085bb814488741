"""Times the worst cases with two engines in one process, which take turns step by step.

A shared machine changes its speed within seconds, so whole answers timed one after the other cannot resolve 3%.
Here both engines meet the same machine. The router, the metrics and Ray are left out.
"""

import argparse
import gc
import secrets
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import machine, worst_cases
from benchmarks.rows import Lane, Row
from deployments.cli.bench.workloads import WARM_UP, Episode
from deployments.settings.command_line import parse
from deployments.settings.reading import read_flags
from engine.local import LocalEngine
from engine.protocol import Request
from engine.resolve import resolve
from engine.worker.startup import start_worker
from test_support.api import ScriptedBackend, serve

_LEAST_TURN_SECONDS = 0.1  # or quick steps would always find the other engine's data in the processor's caches


class Runner:
    """One lane's engine, and what it has done with the present wave."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        config, _ = read_flags(parse(lane.server.serve_arguments))
        self._plan = resolve(config)
        self._engine = LocalEngine(start_worker(self._plan))

    @property
    def busy(self) -> bool:
        return not self._engine.scheduler.idle

    def begin(self, wave: Sequence[Episode]) -> None:
        requests = self._requests(wave)
        self.seconds, self.drafted, self.accepted = 0.0, 0, 0
        self.answers: dict[str, list[int]] = {request.id: [] for request in requests}
        for request in requests:
            self._engine.scheduler.add([request])

    def take_turn(self) -> None:
        began = time.perf_counter()
        while self.busy and time.perf_counter() - began < _LEAST_TURN_SECONDS:
            for output in self._engine.step():
                if output.finish and output.finish.reason == "error":
                    raise RuntimeError(f"a request failed: {output.finish.error}")
                self.answers[output.request_id] += output.tokens
                self.drafted += len(output.drafted_by)
                self.accepted += output.accepted
        self.seconds += time.perf_counter() - began

    def _requests(self, wave: Sequence[Episode]) -> list[Request]:
        """As the router would make them, each under a new salt."""
        backend = ScriptedBackend()
        with serve(self._plan, backend) as served:
            for episode in self._lane.adapt(wave):
                send = served.chat if "messages" in episode.body else served.complete
                send(**episode.body, cache_salt=secrets.token_hex(16)).raise_for_status()
        return list(backend.requests)


def run_wave(runners: Sequence[Runner], wave: Sequence[Episode]) -> None:
    for runner in runners:
        runner.begin(wave)
    while busy := [runner for runner in runners if runner.busy]:
        min(busy, key=lambda runner: runner.seconds).take_turn()


def measure(row: Row) -> bool:
    """Prints the row's line. Returns whether both engines gave the same answers."""
    runners = on, off = [Runner(lane) for lane in row.lanes]
    run_wave(runners, [WARM_UP])
    gc.collect()
    gc.freeze()  # as the worker's process does
    seconds, drafted, accepted, same = [], 0, 0, True
    for number, wave in enumerate(row.waves):
        run_wave(runners[::-1] if number % 2 else runners, wave)
        seconds.append((on.seconds, off.seconds))
        drafted, accepted = drafted + on.drafted, accepted + on.accepted
        same &= list(on.answers.values()) == list(off.answers.values())
    gc.unfreeze()
    ratios = [plain / speculating for speculating, plain in seconds]
    speculating, plain = map(sum, zip(*seconds, strict=True))
    figures = f"{plain / speculating:.3f}× | {min(ratios):.3f} to {max(ratios):.3f} | {accepted} of {drafted}"
    print(f"| {row.title} | {len(ratios)} | {figures} | {'yes' if same else 'NO'} |", flush=True)
    return same


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    worst_cases.add_arguments(parser)
    arguments = parser.parse_args(words)
    print(machine.describe(), end="\n\n")
    print("| traffic | waves | against speculation off | by wave | draft tokens accepted | same answers |")
    print("| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        same = [measure(row) for row in worst_cases.make_rows(arguments, Path(folder))]
    return int(not all(same))


if __name__ == "__main__":
    sys.exit(main())
