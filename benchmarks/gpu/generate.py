"""The same step as transformers' `generate` takes it."""

import statistics
import time
from itertools import pairwise
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.gpu.workload import Case, Workload, wait_for


def time_steps(workload: Workload, device: torch.device) -> list[float]:
    config = transformers.AutoConfig.for_model(**workload.shape.config)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, workload.shape.dtype)).eval()
    return [_time_step(workload, model, case) for case in workload.cases]


def _time_step(workload: Workload, model: Any, case: Case) -> float:
    prompts = torch.randint(workload.shape.vocab, (case.sequences, case.context or case.rows), device=model.device)
    stamps: list[float] = []

    def stamp(tokens: Tensor, scores: Tensor) -> Tensor:
        wait_for(model.device)
        stamps.append(time.perf_counter())
        return scores

    def generate(count: int) -> None:
        options = {"attention_mask": torch.ones_like(prompts), "do_sample": False, "pad_token_id": 0}
        model.generate(prompts, max_new_tokens=count, logits_processor=[stamp], **options)

    if case.rows > 1:
        return workload.seconds(lambda: generate(1))
    generate(2 + workload.repeats)
    return statistics.median(later - earlier for earlier, later in pairwise(stamps[1:]))
