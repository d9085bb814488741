"""Step times side by side."""

import gc
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
import triton

from benchmarks.gpu import generate, ours, stock
from benchmarks.gpu.workload import FULL, REHEARSAL, Case, Workload, wait_for
from engine.model.cache import block_bytes
from forerun_kernels.protocol import Kernels

_FAILED = "failed"
_COPIES = 10  # to a wait, so that the wait's own cost is lost in them


def print_timings(kernels: Kernels[Any, Any]) -> bool:
    """Returns whether forerun's own steps ran."""
    device = kernels.device
    workload = FULL if device.type == "cuda" else REHEARSAL
    bandwidth = _bandwidth(workload, device)
    cases = workload.cases
    columns = {
        "forerun": _column(cases, lambda: ours.time_steps(workload, kernels)),
        "stock torch": _column(cases, lambda: stock.time_steps(workload, device)),
        "generate": _column(cases, lambda: generate.time_steps(workload, device)),
        "bandwidth limit": _column(cases, lambda: [size / bandwidth for size in _streamed_bytes(workload)]),
    }
    drafts = {
        "as a chain": _column(workload.drafts, lambda: ours.time_drafts(workload, kernels, branching=1)),
        "as a binary tree": _column(workload.drafts, lambda: ours.time_drafts(workload, kernels, branching=2)),
    }
    print(f"\n{workload.title}. Milliseconds a step, the median of {workload.repeats}.")
    print(f"torch {torch.__version__}, triton {triton.__version__}, transformers {transformers.__version__}.")
    print(f"The limit is the weights and the KV read once, at the {bandwidth / 1e9:,.0f} GB/s of a plain copy.\n")
    _print_table("step", cases, columns)
    print("\nVerifying one sequence's draft, with the move of the accepted path.\n")
    _print_table("draft", workload.drafts, drafts)
    return all(_FAILED not in column for column in (columns["forerun"], *drafts.values()))


def _print_table(heading: str, cases: Sequence[Case], columns: Mapping[str, list[str]]) -> None:
    print(f"| {heading} | {' | '.join(columns)} |\n|{' --- |' * (1 + len(columns))}")
    for case, *cells in zip(cases, *columns.values(), strict=True):
        print(f"| {case.name} | {' | '.join(cells)} |")


def _column(cases: Sequence[Case], time_steps: Callable[[], list[float]]) -> list[str]:
    """One that fails, as for lack of memory, leaves the others standing."""
    gc.collect()
    torch.cuda.empty_cache()
    try:
        return [f"{seconds * 1e3:.2f}" for seconds in time_steps()]
    except Exception:
        traceback.print_exc()
        return [_FAILED] * len(cases)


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
