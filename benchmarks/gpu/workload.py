"""What is timed, and how."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from engine.checkpoint.config_json import join_settings, model_spec
from engine.checkpoint.files import ModelFiles
from engine.checkpoint.spec import ModelSpec


class Shape(NamedTuple):
    """Of a Qwen2 model."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    max_positions: int = 32_768
    dtype: str = "bfloat16"

    @property
    def config(self) -> dict[str, Any]:
        return {
            "model_type": "qwen2",
            "vocab_size": self.vocab,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "max_position_embeddings": self.max_positions,
        }

    @property
    def spec(self) -> ModelSpec:
        files = ModelFiles("random weights", None, None)
        return model_spec(files, join_settings(files.source, self.config, {}), self.dtype)


class Case(NamedTuple):
    """One step, from token ids to the chosen tokens on the host."""

    sequences: int
    context: int  # tokens that each sequence has cached
    rows: int = 1  # new tokens of each; more than one for a prompt, which has no context, or for a draft

    @property
    def name(self) -> str:
        if not self.context:
            return f"a prompt of {self.rows:,}"
        rows = self.sequences * self.rows
        return f"{rows} row{'s' * (rows > 1)}, context {self.context:,}"

    @property
    def length(self) -> int:
        return self.context + self.rows


class Workload(NamedTuple):
    title: str
    shape: Shape
    cases: tuple[Case, ...]
    drafts: tuple[Case, ...]  # verified as a chain and as a tree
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


QWEN_7B = Shape(layers=28, hidden=3584, intermediate=18944, heads=28, kv_heads=4, head_dim=128, vocab=152_064)
FULL = Workload(
    "Random weights of Qwen2.5-7B's shape, in bfloat16",
    QWEN_7B,
    (Case(1, 512), Case(4, 512), Case(16, 512), Case(64, 512), Case(129, 512), Case(1, 32_000), Case(1, 0, 2048)),
    (Case(1, 512, 16), Case(1, 512, 64), Case(1, 32_000, 16), Case(1, 32_000, 64)),
    repeats=20,
    copy_bytes=1 << 30,
)
REHEARSAL = Workload(
    "A rehearsal on the CPU, whose figures mean nothing",
    Shape(layers=1, hidden=128, intermediate=64, heads=2, kv_heads=1, head_dim=128, vocab=100),
    (Case(2, 5), Case(1, 0, 3)),
    (Case(1, 2, 3),),
    repeats=1,
    copy_bytes=1 << 20,
)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
