"""What can be counted without a GPU: a worker's steps on torch's meta device, and the compiled kernels."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton

from benchmarks.gpu import binaries, setups
from benchmarks.gpu.every_kernel import call_everything
from benchmarks.gpu.hollow import Twins
from benchmarks.gpu.setups import Setup
from benchmarks.gpu.tracing import EXCHANGE, Counts, Trace
from engine.local import LocalEngine
from engine.protocol import Output
from engine.worker.startup import start_worker

ARCHITECTURES = 80, 90
SETUPS = (
    setups.DENSE._replace(speculation=setups.drafting(7)),
    Setup(
        "Qwen2-72B in GPTQ on two ranks, with its 7B draft",
        {**setups.QWEN_72B.config, **setups.GPTQ},
        setups.DENSE.target,
        setups.drafting(7),
        {"tensor_parallel_size": 2},
    ),
    Setup("Qwen3.5-35B-A3B in FP8, with its MTP head", {**setups.QWEN_35B_A3B, **setups.FP8}, None, setups.drafting(3)),
)
_LAYERS = 4  # layers are alike, and share their buffers, so no count depends on how many there are
_REQUESTS, _CONTEXT, _STEPS = 64, 40, 4


class Count(NamedTuple):
    name: str
    value: float
    most: float | None = None

    @property
    def is_over(self) -> bool:
        return self.most is not None and self.value > self.most


def count_steps(setup: Setup, compiler: binaries.Compiler) -> Iterator[Count]:
    """Of rank 0, once all requests draft."""
    trace, ranks = Trace(compiler.launch), setup.flags.get("tensor_parallel_size", 1)
    with tempfile.TemporaryDirectory() as folder:
        plan = setup.changed(num_hidden_layers=_LAYERS).plan(Path(folder), num_gpu_blocks_override=8192)
        with trace.active():
            worker = start_worker(plan, peers=Twins(0, ranks), grammars=False)
            engine, forward, steps, passes = LocalEngine(worker), worker._target.forward, [], []

            def counted(spans: Any) -> Any:
                before, logits = trace.counts.replays, forward(spans)
                passes.append(trace.counts.replays - before)
                return logits

            def counted_step() -> list[Output]:
                trace.counts = Counts()
                steps.append(trace.counts)
                return LocalEngine.step(engine)

            with patch.object(engine, "step", counted_step):
                setups.fill(engine, _REQUESTS, _CONTEXT, drafts=True)
            arriving = max(step.waits for step in steps)
            steps.clear()
            with patch.object(worker._target, "forward", counted):
                for _ in range(_STEPS):
                    depth = max(len(output.drafted_by) for output in counted_step())
    if not all(passes):
        raise RuntimeError("A pass of the target did not go through a graph.")
    pools = {graph.pool() for graph in trace.graphs}
    yield Count(f"MiB of all {len(trace.graphs)} graphs", sum(pool.reserved for pool in pools) / 2**20, 1023)
    yield Count(f"graph replays for a target pass, of up to {worker._target.captured_rows} rows", max(passes), 1)
    yield Count(f"waits in a step, with drafts {depth} deep", max(step.waits for step in steps), 2)
    yield Count("the same, while requests arrive", arriving)
    yield Count(
        f"KiB uploaded in a step of {_REQUESTS} requests", max(step.uploaded_bytes for step in steps) / 1024, 255
    )
    yield Count("launches in a step, outside graphs", max(len(step.launches) for step in steps))
    if not plan.has_experts:
        layers = [layer for graph in trace.graphs for layer in _layers(graph.launches)]
        yield Count("kernels for a dense layer", max(len(layer) - layer.count(EXCHANGE) for layer in layers), 10)
        yield Count("launches beside those, to sum across ranks", max(layer.count(EXCHANGE) for layer in layers))


def count_binaries(compiled: Sequence[binaries.Binary]) -> Iterator[Count]:
    for architecture in ARCHITECTURES:
        own = [binary for binary in compiled if binary.architecture == architecture]
        spilled = max(binary.spilled_bytes for binary in own) / 4
        yield Count(f"sm_{architecture}: registers spilled, in any of {len(own)} kernels", spilled, 0)
        int4 = {"BITS": 4, "FLOATS": False}.items()
        costs = [each.loop_cost or 0 for each in own if int4 <= each.constants.items() and each.constants["ROWS"] >= 64]
        yield Count(f"sm_{architecture}: instructions for a tensor-core operation, int4 from 64 rows", max(costs), 10)


def _layers(launches: list[str]) -> list[list[str]]:
    """From each attention to the next."""
    starts = [index for index, name in enumerate(launches) if name == "_attend"]
    return [launches[start:end] for start, end in pairwise(starts)]


def _print(title: str, counts: Sequence[Count]) -> bool:
    """Returns whether all are within their limits."""
    print(f"\n| {title} | counted | at most |\n| --- | --- | --- |")
    for count in counts:
        limit = "" if count.most is None else f"{count.most:,}{', EXCEEDED' * count.is_over}"
        print(f"| {count.name} | {round(count.value, 1):,g} | {limit} |")
    return not any(count.is_over for count in counts)


def main() -> int:
    compiler = binaries.Compiler(ARCHITECTURES)
    verdicts = [_print(setup.name, list(count_steps(setup, compiler))) for setup in SETUPS]
    with compiler.instead_of_launching():
        call_everything(16, 128, torch.zeros)
    compiled = [binaries.read(kernel) for kernel in compiler.compiled.values()]
    verdicts.append(_print(f"compiled by Triton {triton.__version__}", list(count_binaries(compiled))))
    for binary in compiled:
        if binary.spilled_bytes:
            print(f"sm_{binary.architecture}: {binary.name} {binary.constants} spills {binary.spilled_bytes} bytes.")
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
