"""The worker's own time in a step of 64 requests, on the Triton back end with kernels that do nothing."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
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

_REQUESTS, _CONTEXT, _STEPS = 64, 512, 300
_SMALL = setups.Setup("", REHEARSAL.shape._replace(vocab=512).config)  # so that torch's own operations cost little
_CASES = (
    ("greedy, with no speculation", _SMALL, Sampling(temperature=0.0)),
    ("Qwen's sampling defaults, with no speculation", _SMALL, setups.QWEN_SAMPLING),
    ("the same, with no flags", _SMALL._replace(speculation={}), setups.QWEN_SAMPLING),
)


def step_seconds(setup: setups.Setup, sampling: Sampling) -> list[float]:
    with (
        tempfile.TemporaryDirectory() as folder,
        hollow(torch.device("cpu"), _nothing, _nothing),
        patch.object(Graphs, "record", lambda *_: _nothing),
    ):
        worker = start_worker(setup.plan(Path(folder), num_gpu_blocks_override=8192), grammars=False)
        engine, execute, times = LocalEngine(worker), worker.execute, []

        def timed(step: Any) -> Any:
            started, result = time.perf_counter(), execute(step)
            times.append(time.perf_counter() - started)
            return result

        setups.fill(engine, _REQUESTS, _CONTEXT, sampling)
        with patch.object(worker, "execute", timed):
            for _ in range(_STEPS):
                engine.step()
    return times


def _nothing(*_: object, **__: object) -> None:
    pass


def main() -> None:
    torch.set_num_threads(1)
    print(f"\n{machine.describe()}. Milliseconds of {_STEPS} steps, without Triton's launcher.\n")
    print(f"| {_REQUESTS} requests | median | mean |\n| --- | --- | --- |")
    for name, setup, sampling in _CASES:
        times = step_seconds(setup, sampling)
        print(f"| {name} | {statistics.median(times) * 1e3:.2f} | {statistics.mean(times) * 1e3:.2f} |")


if __name__ == "__main__":
    main()
