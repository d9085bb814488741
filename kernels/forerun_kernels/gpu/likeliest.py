"""Each row's likeliest tokens, without sorting the vocabulary: the best of each stretch, and then the best of those."""

import torch
import triton.language as tl
from torch import Tensor

from forerun_kernels.gpu.launching import kernel, launch, tiles_over
from forerun_kernels.gpu.tiles import SAMPLER

_LAST_ID = tl.constexpr(2**31 - 1)
_NOTHING = tl.constexpr(-(2**63) + 1)


def likeliest(logits: Tensor, count: int) -> Tensor:
    """int64 [rows, count]: tokens in falling order, and ties to the lower id."""
    rows, width = logits.shape
    stretches, each = tiles_over(width, SAMPLER.columns), min(count, SAMPLER.columns)
    keys = logits.new_empty(rows, stretches * each, dtype=torch.int64)
    launch(_nominate, (rows, stretches), SAMPLER, logits, logits.stride(0), keys, width, each, SAMPLER.columns)
    return _LAST_ID.value - (keys.topk(count).values & _LAST_ID.value)


@kernel()
def _nominate(
    logits: tl.tensor, stride: tl.int32, keys: tl.tensor, width: tl.int32, count: tl.int32, COLUMNS: tl.constexpr
) -> None:
    """A key holds the logit as an integer of the same order, and below that the id reversed. So no two are equal."""
    row, stretch = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = stretch * COLUMNS + tl.arange(0, COLUMNS)
    bits = tl.load(logits + row * stride + token, token < width, 0.0).to(tl.int32, bitcast=True)
    rank = tl.where(bits < 0, -(bits & _LAST_ID), bits).to(tl.int64)  # which makes the two zeros equal
    nothing = tl.full((COLUMNS,), _NOTHING, tl.int64)
    left = tl.where(token < width, rank << 32 | (token ^ _LAST_ID).to(tl.int64), nothing)
    keys += (row * tl.num_programs(1) + stretch) * count
    for place in range(count):
        best = tl.max(left, 0)
        tl.store(keys + place, best)
        left = tl.where(left == best, nothing, left)
