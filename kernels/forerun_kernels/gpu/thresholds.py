"""Top-k and top-p as a least logit, which is found bit by bit among the few candidates that could survive.

Candidates are listed in whatever order the device reaches them. Their weights are integers, so no sum depends on it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun_kernels.gpu.launching import kernel, launch, tiles_over
from forerun_kernels.gpu.rules import FLOOR, INTEGERS, REALS, TEMPERATURE, TOP_K, TOP_P, VOCAB, Rules
from forerun_kernels.gpu.tiles import SAMPLER, THRESHOLD

_UNIT = tl.constexpr(2.0**42)  # the likeliest token's weight; those of the largest vocabulary add up within 63 bits
_SIGN = tl.constexpr(2**31)


def raise_floors(adjusted: Tensor, peaks: Tensor, rules: Rules) -> None:
    """Raise each rule's FLOOR to what top-k and top-p keep."""
    rows, width = adjusted.shape
    falling = peaks.sort(descending=True).values
    tallies = adjusted.new_zeros(rows, 2, dtype=torch.int64)  # the candidates' number, and all tokens' weight
    lists = torch.empty_like(adjusted), torch.empty_like(adjusted, dtype=torch.int64), tallies
    common = falling, falling.shape[1], rules.integers, rules.reals, *lists, width
    launch(_list_candidates, (rows, tiles_over(width, SAMPLER.columns)), SAMPLER, adjusted, *common, SAMPLER.columns)
    launch(_raise_floor, (rows,), THRESHOLD, *common, THRESHOLD.columns)


@kernel()
def _list_candidates(
    adjusted: tl.tensor, peaks: tl.tensor, peak_count: tl.int32, integers: tl.tensor, reals: tl.tensor,
    candidates: tl.tensor, weights: tl.tensor, tallies: tl.tensor, width: tl.int32, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    temperature, top_p, top_k, by_rank = _filters(integers, reals, row)
    if (temperature > 0) & (by_rank | (top_p < 1)):
        values = tl.load(adjusted + row * width + token, token < width, float("-inf"))
        largest = tl.load(peaks + row * peak_count).to(tl.float64)
        shares = tl.where(values > float("-inf"), tl.exp((values.to(tl.float64) - largest) / temperature), 0.0)
        own_weights = (shares * _UNIT).to(tl.int64)
        if by_rank:
            kept = values >= tl.load(peaks + row * peak_count + top_k - 1, top_k <= peak_count, float("-inf"))
        else:
            kept = shares * width >= 1 - top_p  # the others together hold less than top-p drops
            tl.atomic_add(tallies + 2 * row + 1, tl.sum(own_weights, 0), sem="relaxed")
        kept &= values > float("-inf")
        start = tl.atomic_add(tallies + 2 * row, tl.sum(kept.to(tl.int64), 0), sem="relaxed")
        place = row * width + start + tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.store(candidates + place, values, kept)
        tl.store(weights + place, own_weights, kept)


@kernel()
def _raise_floor(
    peaks: tl.tensor, peak_count: tl.int32, integers: tl.tensor, reals: tl.tensor,
    candidates: tl.tensor, weights: tl.tensor, tallies: tl.tensor, width: tl.int32, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    _, top_p, top_k, by_rank = _filters(integers, reals, row)
    count, whole = tl.load(tallies + 2 * row).to(tl.int32), tl.load(tallies + 2 * row + 1)
    candidates += row * width
    weights += row * width
    if count > 0:
        least = tl.full((), float("-inf"), tl.float32)
        if by_rank:
            least = _highest_pivot(candidates, None, count, top_k, COLUMNS)
            whole = _weight_from(least, candidates, weights, count, COLUMNS)
        if top_p < 1:
            needed = tl.maximum(tl.ceil(top_p * whole.to(tl.float64)).to(tl.int64), 1)
            least = tl.maximum(least, _highest_pivot(candidates, weights, count, needed, COLUMNS))
        floor, cell = (
            least.to(tl.float64) - tl.load(peaks + row * peak_count).to(tl.float64),
            reals + row * REALS + FLOOR,
        )
        tl.store(cell, tl.maximum(floor, tl.load(cell)))


@triton.jit
def _filters(
    integers: tl.tensor, reals: tl.tensor, row: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The temperature, top-p, top-k, and whether that drops anything."""
    top_k, reals = tl.load(integers + row * INTEGERS + TOP_K), reals + row * REALS
    return (
        tl.load(reals + TEMPERATURE),
        tl.load(reals + TOP_P),
        top_k,
        top_k < tl.load(integers + row * INTEGERS + VOCAB),
    )


@triton.jit
def _highest_pivot(
    candidates: tl.tensor, weights: tl.tensor, count: tl.tensor, needed: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The largest float32 from which the candidates up have the `needed` weight, or else -inf."""
    rank, pivot = tl.full((), -_SIGN, tl.int64), tl.full((), float("-inf"), tl.float32)
    for bit in range(31, -1, -1):
        higher = rank + (tl.full((), 1, tl.int64) << bit)
        trial = tl.where(higher < 0, -higher - _SIGN, higher).to(tl.int32).to(tl.float32, bitcast=True)
        enough = _weight_from(trial, candidates, weights, count, COLUMNS) >= needed
        rank, pivot = tl.where(enough, higher, rank), tl.where(enough, trial, pivot)
    return pivot


@triton.jit
def _weight_from(
    pivot: tl.tensor, candidates: tl.tensor, weights: tl.tensor, count: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Without `weights`, each weighs 1."""
    totals = tl.zeros((COLUMNS,), tl.int64)
    for start in range(0, count, COLUMNS):
        at = start + tl.arange(0, COLUMNS)
        own = 1 if weights is None else tl.load(weights + at, at < count)
        totals += tl.where((at < count) & (tl.load(candidates + at, at < count) >= pivot), own, 0)
    return tl.sum(totals, 0)
