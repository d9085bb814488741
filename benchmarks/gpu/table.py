"""Step times side by side."""

import sys

import torch
import transformers
import triton

from benchmarks.gpu import generate, ours, stock
from benchmarks.gpu.printing import print_heading, print_row
from benchmarks.gpu.workload import FULL, REHEARSAL, Case, Workload, wait_for
from engine.model.cache import block_bytes
from forerun_kernels.select import load_kernels

_COPIES = 10  # to a wait, so that the wait's own cost is lost in them


def main() -> int:
    """The status is 0 if forerun's own steps ran."""
    kernels = load_kernels("triton")
    device = kernels.device
    workload = FULL if device.type == "cuda" else REHEARSAL
    bandwidth = _bandwidth(workload, device)
    cases = workload.cases
    print(f"\n{workload.title}. Milliseconds a step, the median of {workload.repeats}.")
    print(f"torch {torch.__version__}, triton {triton.__version__}, transformers {transformers.__version__}.")
    print(f"The limit is the weights and the KV read once, at the {bandwidth / 1e9:,.0f} GB/s of a plain copy.")
    print_heading("step", [case.name for case in cases])
    own = print_row("forerun", lambda: ours.time_steps(workload, kernels))
    limit = print_row("bandwidth limit", lambda: [size / bandwidth for size in _streamed_bytes(workload)])
    peer = print_row("stock torch", lambda: stock.time_steps(workload, device))
    print_row("generate", lambda: generate.time_steps(workload, device))
    if own and peer and workload is FULL:
        print(f"\nOne row takes {own[0] / limit[0]:.2f}× the limit, and should take at most 1.25×.")
        print(f"64 rows take {own[cases.index(Case(64, 512))] / own[0]:.2f}× one, and should take at most 1.3×.")
        print(f"A prompt has {peer[-1] / own[-1]:.2f}× stock torch's speed, and should have at least 0.8×.")
    print_heading("verifying one draft, and moving its accepted path", [case.name for case in workload.drafts])
    chain = print_row("as a chain", lambda: ours.time_drafts(workload, kernels, branching=1))
    tree = print_row("as a binary tree", lambda: ours.time_drafts(workload, kernels, branching=2))
    return int(not (own and chain and tree))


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


if __name__ == "__main__":
    sys.exit(main())
