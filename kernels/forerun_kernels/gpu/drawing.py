"""The sampler's draw: the best survivor of each stretch of the vocabulary, and then the best of those."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun_kernels import sampling
from forerun_kernels.gpu.launching import kernel, launch, tiles_over
from forerun_kernels.gpu.rules import FLOOR, GIVEN, INTEGERS, KEY, REALS, TEMPERATURE, Rules
from forerun_kernels.gpu.tiles import SAMPLER

_GOLDEN = tl.constexpr(sampling.GOLDEN)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, sampling.MIX_MULTIPLIERS)
_NO_TOKEN = tl.constexpr(sampling.NO_TOKEN)
_FIELDS = tl.constexpr(5)  # of a stretch's summary, and of a row's result


def draw(logits: Tensor, adjusted: Tensor, largest: Tensor, rules: Rules) -> Tensor:
    """float64 [rows, 5]: the token, its lead, its raw logit, the largest, and the log of the raw softmax's total."""
    rows, width = logits.shape
    stretches = tiles_over(width, SAMPLER.columns)
    if stretches > SAMPLER.columns:
        raise ValueError(f"{width} logits are more than the sampler's {SAMPLER.columns**2}")
    summaries = logits.new_empty(rows, stretches, _FIELDS.value, dtype=torch.float64)
    results = summaries.new_empty(rows, _FIELDS.value)
    common = logits, logits.stride(0), rules.integers, summaries
    launch(_summarize, (rows, stretches), SAMPLER, *common, adjusted, largest, rules.reals, width, SAMPLER.columns)
    launch(_choose, (rows,), SAMPLER, *common, results, stretches, SAMPLER.columns)
    return results


@kernel()
def _summarize(
    logits: tl.tensor, stride: tl.int32, integers: tl.tensor, summaries: tl.tensor,
    adjusted: tl.tensor, largest: tl.tensor, reals: tl.tensor, width: tl.int32, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, stretch = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = stretch * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(adjusted + row * width + token, token < width, float("-inf")).to(tl.float64)
    shifted = values - tl.load(largest + row).to(tl.float64)
    survives = (values > float("-inf")) & (shifted >= tl.load(reals + row * REALS + FLOOR))
    scores = tl.where(survives, shifted, float("-inf"))
    temperature = tl.load(reals + row * REALS + TEMPERATURE)
    if (temperature > 0) & (tl.max(survives.to(tl.int32), 0) > 0):
        scores += temperature * _noise(tl.load(integers + row * INTEGERS + KEY), token)
    best, index, runner_up = _best_two(scores, COLUMNS)

    raw = tl.load(logits + row * stride + token, token < width, float("-inf"))
    top = tl.max(tl.where(raw == raw, raw, float("inf")), 0)
    total = tl.sum(tl.where(raw > float("-inf"), tl.exp(raw - top), 0.0).to(tl.float64), 0)
    summary = summaries + (row * tl.num_programs(1) + stretch) * _FIELDS
    _write(summary, best, stretch * COLUMNS + index, runner_up, top, total)


@kernel()
def _choose(
    logits: tl.tensor, stride: tl.int32, integers: tl.tensor, summaries: tl.tensor,
    results: tl.tensor, stretches: tl.int32, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, stretch = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    summaries += row * stretches * _FIELDS
    each, present = summaries + stretch * _FIELDS, stretch < stretches
    best, winner, runner_up = _best_two(tl.load(each, present, float("-inf")), COLUMNS)
    runner_up = tl.maximum(runner_up, tl.load(summaries + winner * _FIELDS + 2))
    drawn = tl.where(best > float("-inf"), tl.load(summaries + winner * _FIELDS + 1).to(tl.int64), _NO_TOKEN)

    tops = tl.load(each + 3, present, float("-inf"))
    top = tl.max(tops, 0)
    total = tl.sum(tl.load(each + 4, present, 0.0) * tl.exp(tops - top), 0)
    given = tl.load(integers + row * INTEGERS + GIVEN)
    token = tl.where(tl.abs(top) < float("inf"), tl.where(given >= 0, given, drawn), _NO_TOKEN)
    logit = tl.load(logits + row * stride + token, token >= 0, 0.0)
    _write(results + row * _FIELDS, token, best - runner_up, logit, top, tl.log(total))


@triton.jit
def _noise(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    word = key.to(tl.uint64, bitcast=True) + (token + 1).to(tl.uint64) * tl.full((), _GOLDEN, tl.uint64)
    word = (word ^ word >> 30) * tl.full((), _FIRST_MULTIPLIER, tl.uint64)
    word = (word ^ word >> 27) * tl.full((), _SECOND_MULTIPLIER, tl.uint64)
    uniform = (((word ^ word >> 31) >> 32).to(tl.float64) + 0.5) * 2.0**-32
    return -tl.log(-tl.log(uniform))


@triton.jit
def _best_two(scores: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The best score, the first index that has it, and the best of the rest."""
    each = tl.arange(0, COLUMNS)
    best = tl.max(scores, 0)
    index = tl.min(tl.where(scores < best, COLUMNS - 1, each), 0)
    return best, index, tl.max(tl.where(each == index, float("-inf"), scores), 0)


@triton.jit
def _write(out: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, e: tl.tensor) -> None:
    tl.store(out, a.to(tl.float64))
    tl.store(out + 1, b.to(tl.float64))
    tl.store(out + 2, c.to(tl.float64))
    tl.store(out + 3, d.to(tl.float64))
    tl.store(out + 4, e.to(tl.float64))
