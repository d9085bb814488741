"""The worker's own time in a step of 64 requests, on the Triton back end with kernels that do nothing.

The tokens are random, so no draft pays.
"""

import gc
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from benchmarks import machine
from benchmarks.gpu import setups
from benchmarks.gpu.hollow import hollow
from benchmarks.gpu.workload import REHEARSAL
from engine.local import LocalEngine
from engine.protocol import Sampling
from engine.worker.startup import start_worker
from forerun_kernels.gpu.graphs import Graphs

_REQUESTS, _CONTEXT, _STEPS = 64, 512, 900
_PASS_SECONDS = 0.008  # about a 7B's on an H100
_VOCAB = 512  # so that torch's own operations cost little
_SMALL = setups.Setup("", REHEARSAL.shape._replace(vocab=_VOCAB).config)
_CASES = (
    ("greedy, with no speculation", _SMALL, Sampling(temperature=0.0)),
    ("Qwen's sampling defaults, with no speculation", _SMALL, setups.QWEN_SAMPLING),
    ("the same, with no flags", _SMALL._replace(speculation={}), setups.QWEN_SAMPLING),
)


class _Device:
    """Each graph keeps it busy for a fixed time."""

    def __init__(self) -> None:
        self.waited = self.idled = 0.0
        self.busy_until = time.perf_counter()

    def replay(self) -> None:
        start = max(self.busy_until, time.perf_counter())
        self.idled += start - self.busy_until
        self.busy_until = start + _PASS_SECONDS

    def wait(self) -> None:
        self.waited += max(0.0, self.busy_until - time.perf_counter())
        while time.perf_counter() < self.busy_until:  # as CUDA does; sleeping would slow the core down
            pass


class Times(NamedTuple):
    """Seconds of one step."""

    working: float
    idle: float  # the device


def step_seconds(setup: setups.Setup, sampling: Sampling) -> list[Times]:
    """The scheduler's time is left out, since it has a process of its own."""
    device = _Device()
    with (
        tempfile.TemporaryDirectory() as folder,
        hollow(torch.device("cpu"), _nothing, device.wait, range(3, _VOCAB)),
        patch.object(Graphs, "record", lambda *_: device.replay),
    ):
        worker = start_worker(setup.plan(Path(folder), num_gpu_blocks_override=8192), grammars=False)
        engine, execute, times, ended = LocalEngine(worker), worker.execute, [], time.perf_counter()

        def timed(step: Any) -> Any:
            nonlocal ended
            device.waited, device.idled, started = 0.0, 0.0, time.perf_counter()
            device.busy_until += started - ended
            result, ended = execute(step), time.perf_counter()
            times.append(Times(ended - started - device.waited, device.idled))
            return result

        gc.freeze()  # as a served worker does
        with patch.object(worker, "execute", timed):
            setups.fill(engine, _REQUESTS, _CONTEXT, sampling)
            for _ in range(_STEPS):
                engine.step()
    return times[-_STEPS:]


def _nothing(*_: object, **__: object) -> None:
    pass


def main() -> None:
    torch.set_num_threads(1)
    print(f"\n{machine.describe()}. Milliseconds, the mean of {_STEPS} steps.")
    print("The device should idle for less than 1. Triton's launcher, CUDA's calls and the socket are left out.\n")
    print(f"| {_REQUESTS} requests | in all | while the device idles |\n| --- | --- | --- |")
    for name, setup, sampling in _CASES:
        means = (statistics.mean(column) * 1e3 for column in zip(*step_seconds(setup, sampling), strict=True))
        print(f"| {name} | {' | '.join(f'{mean:.2f}' for mean in means)} |")


if __name__ == "__main__":
    main()
