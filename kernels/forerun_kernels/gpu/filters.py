"""What the sampler does to each logit by itself: bias, penalties and the mask."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun_kernels.gpu.launching import kernel, launch, tiles_over
from forerun_kernels.gpu.rules import (
    BIAS,
    FREQUENCY,
    HISTORY,
    INTEGERS,
    MASK,
    PENDING,
    PENDING_COUNT,
    PRESENCE,
    REALS,
    REPETITION,
    VOCAB,
    Rules,
)
from forerun_kernels.gpu.tiles import PEAK_SPAN, SAMPLER

_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


def adjust(logits: Tensor, rules: Rules) -> tuple[Tensor, Tensor]:
    """A copy of logits [rows, width] after bias and penalties, with -inf for the tokens that may not be drawn.

    With it come its peaks [rows, n]: the largest of every `PEAK_SPAN` logits.
    """
    rows, width = logits.shape
    grid = rows, tiles_over(width, SAMPLER.columns)
    adjusted, peaks = logits.new_empty(rows, width), logits.new_empty(rows, grid[1] * SAMPLER.columns // PEAK_SPAN)
    launch(_adjust, grid, SAMPLER, logits, logits.stride(0), *rules, adjusted, peaks, width, PEAK_SPAN, SAMPLER.columns)
    return adjusted, peaks


@kernel()
def _adjust(
    logits: tl.tensor, stride: tl.int32, integers: tl.tensor, reals: tl.tensor, arrays: tl.tensor,
    resident: tl.tensor, adjusted: tl.tensor, peaks: tl.tensor, width: tl.int32,
    SPAN: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    integers += row * INTEGERS
    token = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    known = token < tl.load(integers + VOCAB)
    bias, history, mask = tl.load(integers + BIAS), tl.load(integers + HISTORY), tl.load(integers + MASK)
    values = tl.load(logits + row * stride + token, known, 0.0)
    if bias >= 0:
        values += tl.load(resident + bias + token, known, 0).to(tl.float32, bitcast=True)
    if history >= 0:
        seen = tl.load(resident + history + token, known, 0)
        for index in range(tl.load(integers + PENDING_COUNT).to(tl.int32)):
            seen += tl.where(token == tl.load(arrays + tl.load(integers + PENDING) + index), 2, 0)
        values = _penalize(values, seen, reals + row * REALS)
    allowed = known
    if mask >= 0:
        allowed &= (tl.load(arrays + mask + token // 32, known, 0) >> token % 32 & 1) != 0
    values = tl.where(allowed, tl.minimum(values, _LARGEST), float("-inf"))
    tl.store(adjusted + row * width + token, values, token < width)
    peaks += (row * tl.num_programs(1) + tl.program_id(1)) * (COLUMNS // SPAN)
    tl.store(peaks + tl.arange(0, COLUMNS // SPAN), tl.max(tl.reshape(values, (COLUMNS // SPAN, SPAN)), 1))


@triton.jit
def _penalize(values: tl.tensor, seen: tl.tensor, reals: tl.tensor) -> tl.tensor:
    repetition = tl.load(reals + REPETITION).to(tl.float32)
    presence, frequency = tl.load(reals + PRESENCE).to(tl.float32), tl.load(reals + FREQUENCY).to(tl.float32)
    values = tl.where(seen > 0, tl.where(values > 0, tl.div_rn(values, repetition), values * repetition), values)
    return tl.where(seen > 1, values - (presence + (seen // 2).to(tl.float32) * frequency), values)
