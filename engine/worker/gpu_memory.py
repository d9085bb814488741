"""The KV cache's size on a GPU: what is left of the allowed memory once the largest step has been tried."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from engine.drafting.interface import Computed, Context, DraftModel, Question
from engine.errors import StartupError
from engine.model.cache import asked_blocks, context_blocks, count_blocks, shared_block_bytes, within
from engine.model.decoder import PASS_ROWS, Decoder, Span
from engine.model.shard import WHOLE, Shard
from engine.plan import Plan
from forerun_kernels.protocol import Kernels, MemoryUsage
from forerun_kernels.sampling import SampleRow, SampleRule

SLACK_BYTES = 512 << 20  # the allocator's rounding, and the penalties of many requests at once
_LOGITS_BYTES = 2 << 30


def step_rows(plan: Plan) -> int:
    """The most rows in a step. Each may want logits, and a pass is no faster for following a longer one."""
    config = plan.config
    affordable = max(_LOGITS_BYTES // (4 * plan.target.vocab), PASS_ROWS, config.max_num_seqs)
    return min(config.max_num_batched_tokens, affordable)


def run_largest_step(plan: Plan, kernels: Kernels[Any, Any], target: Decoder) -> None:
    """Every row wants logits and all of the sampler, which also compiles its kernels. Only block 0 is written."""
    rows, vocab = step_rows(plan), plan.target.vocab
    length, table = min(PASS_ROWS, plan.max_model_len), np.zeros(PASS_ROWS, np.int32)
    counts = [min(length, rows - done) for done in range(0, rows, length)]
    logits = target.forward([Span([0] * count, 0, table, count) for count in counts])
    rule = SampleRule(vocab, temperature=1.0, top_p=0.5)
    kernels.sample(logits, [SampleRow(rule, 0, logprobs=1)] * rows)


def run_largest_guess(plan: Plan, head: DraftModel) -> None:
    """After `run_largest_step`, a head reads one of its rows for each request that may run, and guesses for all."""
    table, row = np.zeros(PASS_ROWS, np.int32), SampleRow(SampleRule(plan.target.vocab, temperature=1.0, top_p=0.5), 0)
    contexts = [cast(Context, _StandIn([0, 0], table)) for _ in range(plan.config.max_num_seqs)]
    head.observe([Computed(context, 0, [0]) for context in contexts])
    head.guess([Question(context, (), row) for context in contexts if head.backlog(context) is not None])


@dataclass(eq=False)
class _StandIn:
    """What a head reads of a request."""

    tokens: list[int]
    blocks: NDArray[np.int32]


def allowed_bytes(plan: Plan, usage: MemoryUsage) -> int:
    share = 1.0 if asked_blocks(plan) else plan.config.gpu_memory_utilization
    return min(int(usage.total * share), usage.available)


def fit_blocks(plan: Plan, usage: MemoryUsage, shard: Shard = WHOLE) -> int:
    config, each = plan.config, shared_block_bytes(plan, shard)
    sized_by_flag = asked_blocks(plan, shard) is not None
    allowed = allowed_bytes(plan, usage)
    fitting = (allowed - usage.taken - SLACK_BYTES) // each - 1  # one block is for padding rows
    needed = count_blocks(plan, None, shard) if sized_by_flag else context_blocks(within(plan, fitting))
    if fitting >= needed:
        return needed if sized_by_flag else fitting

    if sized_by_flag:
        flag = "--kv-cache-memory-bytes" if config.num_gpu_blocks_override is None else "--num-gpu-blocks-override"
        cache, remedy = f"the KV cache that {flag} asks for", f"lower {flag}"
    else:
        cache, remedy = f"the KV cache for one request of {plan.max_model_len} tokens", "lower --max-model-len"
    more = "raise --gpu-memory-utilization" if allowed < usage.available else "free some of the GPU's memory"
    raise StartupError(
        f"forerun may use {_gibibytes(allowed)} of the GPU's {_gibibytes(usage.total)}, but the weights and the "
        f"largest step take {_gibibytes(usage.taken + SLACK_BYTES)} and {cache} needs {_gibibytes(needed * each)}; "
        f"{remedy} or --max-num-batched-tokens, or {more}."
    )


def exhausted(usage: MemoryUsage) -> StartupError:
    """For an allocation that has just failed."""
    return StartupError(
        f"The GPU ran out of memory at start-up, with {_gibibytes(usage.taken)} of its "
        f"{_gibibytes(usage.total)} taken by forerun and {_gibibytes(usage.available - usage.taken)} free; "
        "lower --max-num-batched-tokens or --gpu-memory-utilization, "
        "drop the draft model, or use a smaller model or a 16-bit --dtype."
    )


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
