"""Whole steps of the engine, with Qwen's sampling defaults, for each kind of model."""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu import ranks, setups
from benchmarks.gpu.printing import print_heading, print_row
from benchmarks.gpu.setups import DENSE, Setup
from benchmarks.gpu.workload import FULL, REHEARSAL
from engine.local import LocalEngine
from forerun_kernels.gpu.arithmetic import INTERPRETED

_HYBRID = Setup("8 layers of Qwen3.5-35B-A3B in FP8", {**setups.QWEN_35B_A3B, **setups.FP8, "num_hidden_layers": 8})
_TWO_RANKS = DENSE._replace(name="the 7B on two ranks", flags={"tensor_parallel_size": 2})
_SETUPS = (
    DENSE,
    DENSE.changed(**setups.GPTQ)._replace(name="the same in GPTQ int4"),
    DENSE.changed(**setups.FP8)._replace(name="in FP8, with an FP8 KV cache", flags={"kv_cache_dtype": "fp8"}),
    _HYBRID,
    _HYBRID._replace(name="with 3 tokens from its MTP head", speculation={"method": "mtp", **setups.drafting(3)}),
    *[_TWO_RANKS] * (torch.cuda.device_count() > 1),
)
_TINY = {
    **{key: value for key, value in REHEARSAL.shape._replace(vocab=512).config.items() if key != "model_type"},
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_value_head_dim": 16,
}


def _step_seconds(setup: Setup, counts: tuple[int, ...]) -> Iterator[float]:
    workload, context = (REHEARSAL, 2) if INTERPRETED else (FULL, 512)
    if INTERPRETED:
        hybrid = {"num_hidden_layers": 2, "full_attention_interval": 2} if "num_experts" in setup.target else {}
        setup = setup.changed(**_TINY | hybrid)
    with tempfile.TemporaryDirectory() as folder:
        plan = setup.plan(Path(folder), max_model_len=2048, num_gpu_blocks_override=128 * counts[-1])
        with ranks.started(plan) as worker:
            engine = LocalEngine(worker)
            for running, count in zip((0, *counts), counts, strict=False):
                setups.fill(engine, count - running, context, beside=running)
                yield workload.seconds(engine.step)


def main() -> int:
    counts = (1,) if INTERPRETED else (1, 64)
    print("\nMilliseconds a step through the scheduler and the worker, by the number of requests.")
    print_heading("random weights", [str(count) for count in counts])
    rows = [print_row(setup.name, partial(_step_seconds, setup, counts)) for setup in _SETUPS]
    return int(not all(rows))


if __name__ == "__main__":
    sys.exit(main())
