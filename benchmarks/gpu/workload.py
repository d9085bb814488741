"""What is timed, and how."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from engine.checkpoint.spec import ModelSpec


class Case(NamedTuple):
    """One step, from token ids to the chosen tokens on the host."""

    sequences: int
    context: int  # tokens that each sequence has cached
    rows: int = 1  # new tokens of each; more than one only for a prompt, which has no context

    @property
    def name(self) -> str:
        if self.rows > 1:
            return f"a prompt of {self.rows:,}"
        return f"{self.sequences} row{'s' * (self.sequences > 1)}, context {self.context:,}"

    @property
    def length(self) -> int:
        return self.context + self.rows


class Workload(NamedTuple):
    title: str
    spec: ModelSpec
    cases: tuple[Case, ...]
    repeats: int
    copy_bytes: int  # far more than the device's caches hold

    def seconds(self, run: Callable[[], object]) -> float:
        """The median, after one run to warm up. `run` must wait for its result."""
        times = []
        for _ in range(1 + self.repeats):
            started = time.perf_counter()
            run()
            times.append(time.perf_counter() - started)
        return statistics.median(times[1:])


_QWEN_7B = ModelSpec(
    source="random weights",
    revision=None,
    dtype="bfloat16",
    layers=28,
    hidden=3584,
    intermediate=18944,
    heads=28,
    kv_heads=4,
    head_dim=128,
    vocab=152_064,
    max_positions=32_768,
    rms_eps=1e-6,
    rope_frequencies=tuple(1e6 ** (-pair / 64) for pair in range(64)),
    tied_embeddings=False,
    attention_bias=True,
    mlp_bias=False,
)
FULL = Workload(
    "Random weights of Qwen2.5-7B's shape, in bfloat16",
    _QWEN_7B,
    (Case(1, 512), Case(4, 512), Case(16, 512), Case(64, 512), Case(1, 32_000), Case(1, 0, 2048)),
    repeats=20,
    copy_bytes=1 << 30,
)
REHEARSAL = Workload(
    "A rehearsal on the CPU, whose figures mean nothing",
    replace(_QWEN_7B, layers=1, hidden=128, intermediate=64, heads=2, kv_heads=1, vocab=100),
    (Case(2, 5), Case(1, 0, 3)),
    repeats=1,
    copy_bytes=1 << 20,
)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
