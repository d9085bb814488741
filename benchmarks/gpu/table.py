"""Step times side by side."""

import gc
import traceback
from collections.abc import Callable
from typing import Any

import torch
import transformers
import triton

from benchmarks.gpu import generate, ours, stock
from benchmarks.gpu.workload import FULL, REHEARSAL, Workload, wait_for
from engine.model.cache import block_bytes
from forerun_kernels.protocol import Kernels

_FAILED = "failed"
_COPIES = 10  # to a wait, so that the wait's own cost is lost in them


def print_timings(kernels: Kernels[Any, Any]) -> bool:
    """Returns whether forerun's own steps ran."""
    device = kernels.device
    workload = FULL if device.type == "cuda" else REHEARSAL
    bandwidth = _bandwidth(workload, device)
    columns = {
        "forerun": _column(workload, lambda: ours.time_steps(workload, kernels)),
        "stock torch": _column(workload, lambda: stock.time_steps(workload, device)),
        "generate": _column(workload, lambda: generate.time_steps(workload, device)),
        "bandwidth limit": _column(workload, lambda: [size / bandwidth for size in _streamed_bytes(workload)]),
    }
    print(f"\n{workload.title}. Milliseconds a step, the median of {workload.repeats}.")
    print(f"torch {torch.__version__}, triton {triton.__version__}, transformers {transformers.__version__}.")
    print(f"The limit is the weights and the KV read once, at the {bandwidth / 1e9:,.0f} GB/s of a plain copy.\n")
    print(f"| step | {' | '.join(columns)} |\n|{' --- |' * (1 + len(columns))}")
    for case, *cells in zip(workload.cases, *columns.values(), strict=True):
        print(f"| {case.name} | {' | '.join(cells)} |")
    return _FAILED not in columns["forerun"]


def _column(workload: Workload, time_steps: Callable[[], list[float]]) -> list[str]:
    """One that fails, as for lack of memory, leaves the others standing."""
    gc.collect()
    torch.cuda.empty_cache()
    try:
        return [f"{seconds * 1e3:.2f}" for seconds in time_steps()]
    except Exception:
        traceback.print_exc()
        return [_FAILED] * len(workload.cases)


def _bandwidth(workload: Workload, device: torch.device) -> float:
    """Bytes read and written a second."""
    source, target = torch.rand(2, workload.copy_bytes // 4, device=device)

    def copy() -> None:
        for _ in range(_COPIES):
            target.copy_(source)
        wait_for(device)

    return 2 * _COPIES * workload.copy_bytes / workload.seconds(copy)


def _streamed_bytes(workload: Workload) -> list[int]:
    shape = workload.shape
    layer = shape.hidden * (2 * (shape.heads + shape.kv_heads) * shape.head_dim + 3 * shape.intermediate)
    weights = (shape.layers * layer + shape.vocab * shape.hidden) * getattr(torch, shape.dtype).itemsize
    return [weights + block_bytes(shape.spec, case.sequences * case.length) for case in workload.cases]
