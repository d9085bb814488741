"""What decides the sampler's survivors: bias, penalties and the mask, then top-k and top-p."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun_kernels.gpu.launching import kernel, launch, tiles_over
from forerun_kernels.gpu.rules import (
    BIAS,
    FLOOR,
    FREQUENCY,
    HISTORY,
    INTEGERS,
    MASK,
    PENDING,
    PENDING_COUNT,
    PRESENCE,
    REALS,
    REPETITION,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    VOCAB,
    Rules,
)
from forerun_kernels.gpu.tiles import SAMPLER

_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


def adjust(logits: Tensor, rules: Rules) -> Tensor:
    """A copy of logits [rows, width] after bias and penalties, with -inf for the tokens that may not be drawn."""
    rows, width = logits.shape
    adjusted = logits.new_empty(rows, width)
    grid = rows, tiles_over(width, SAMPLER.columns)
    launch(_adjust, grid, SAMPLER, logits, logits.stride(0), *rules, adjusted, width, SAMPLER.columns)
    return adjusted


def raise_floors(falling: Tensor, rules: Rules) -> None:
    """Raise each rule's FLOOR to what top-k and top-p keep. falling: the adjusted logits, each row sorted."""
    rows, width = falling.shape
    launch(_raise_floor, (rows,), SAMPLER, falling.contiguous(), rules.integers, rules.reals, width, SAMPLER.columns)


@kernel()
def _adjust(
    logits: tl.tensor, stride: tl.int32, integers: tl.tensor, reals: tl.tensor, arrays: tl.tensor,
    resident: tl.tensor, adjusted: tl.tensor, width: tl.int32, COLUMNS: tl.constexpr,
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
    tl.store(
        adjusted + row * width + token, tl.where(allowed, tl.minimum(values, _LARGEST), float("-inf")), token < width
    )


@triton.jit
def _penalize(values: tl.tensor, seen: tl.tensor, reals: tl.tensor) -> tl.tensor:
    repetition = tl.load(reals + REPETITION).to(tl.float32)
    presence, frequency = tl.load(reals + PRESENCE).to(tl.float32), tl.load(reals + FREQUENCY).to(tl.float32)
    values = tl.where(seen > 0, tl.where(values > 0, tl.div_rn(values, repetition), values * repetition), values)
    return tl.where(seen > 1, values - (presence + (seen // 2).to(tl.float32) * frequency), values)


@kernel()
def _raise_floor(
    falling: tl.tensor, integers: tl.tensor, reals: tl.tensor, width: tl.int32, COLUMNS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    falling += row * width
    reals += row * REALS
    temperature, top_p = tl.load(reals + TEMPERATURE), tl.load(reals + TOP_P)
    if temperature > 0:
        kth = tl.load(falling + tl.load(integers + row * INTEGERS + TOP_K) - 1).to(tl.float64)
        floor = kth - tl.load(falling).to(tl.float64)
        if top_p < 1:
            whole, _ = _accumulate(falling, width, floor, temperature, float("inf"), COLUMNS)
            _, floor = _accumulate(falling, width, floor, temperature, top_p * whole, COLUMNS)
        tl.store(reals + FLOOR, tl.maximum(floor, tl.load(reals + FLOOR)))


@triton.jit
def _accumulate(
    falling: tl.tensor, width: tl.tensor, floor: tl.tensor, temperature: tl.tensor, enough: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Add up weights from the likeliest down, until `floor` or `enough`. Returns the sum and the last logit needed."""
    largest = tl.load(falling).to(tl.float64)
    total, lowest = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    start, more = tl.zeros((), tl.int32), width > 0
    while more:
        rank = start + tl.arange(0, COLUMNS)
        shifted = tl.load(falling + rank, rank < width, float("-inf")).to(tl.float64) - largest
        kept = (shifted >= floor) & (shifted > float("-inf"))
        weights = tl.where(kept, tl.exp(shifted / temperature), 0.0)
        needed = kept & (total + (tl.cumsum(weights, 0) - weights) < enough)
        lowest = tl.minimum(lowest, tl.min(tl.where(needed, shifted, 0.0), 0))
        total += tl.sum(weights, 0)
        start += COLUMNS
        more = tl.sum(needed.to(tl.int32), 0) == COLUMNS
    return total, lowest
