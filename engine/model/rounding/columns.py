"""Which of a 4-bit matrix's inputs get twice the bits.

An input's share of a product's error is its mean square, and in trained models a few inputs have much of it. With those
refined, wide groups are as accurate as narrow ones would be, in fewer bytes.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from engine.checkpoint.quantized import GROUP_UNIT
from forerun_kernels.protocol import Columns

WIDE_GROUP = 128

_FLOOR = 0.3  # of the median, for every input, since the sample cannot have stirred all that matter
# Anywhere else, 1% more bytes buy about 3% less squared error. Refined inputs must do better than that.
_WORTH = 4.0
_REFINED_COST = 0.01  # of an error in a first column, nearly all of which the second makes good


def weigh(energy: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each input's importance, given its sum of squares over a sample."""
    if not 0 < energy.sum(dtype=np.float64) < math.inf:  # the sample tells nothing
        energy = np.ones_like(energy)
    importance = energy / energy.mean(dtype=np.float64)
    return (importance + _FLOOR * np.median(importance[importance > 0])).astype(np.float32)


def plan_columns(energy: NDArray[np.float32]) -> tuple[int, Columns]:
    """The group size and the columns."""
    group, importance = math.gcd(len(energy), WIDE_GROUP), weigh(energy)
    ranked = np.argsort(-importance, kind="stable")
    count = _count_refined(importance[ranked], group) if group >= GROUP_UNIT else 0
    if count == 0:
        return max(group, GROUP_UNIT), Columns(torch.from_numpy(importance))
    # Side by side, the large inputs also coarsen at most one group of small ones when a row is rounded to 8 bits.
    order = np.concatenate([ranked[:count], np.sort(ranked[count:]), ranked[:count]])
    costs = importance[order]
    costs[:count] *= _REFINED_COST
    return group, Columns(torch.from_numpy(costs), torch.from_numpy(order).int())


def _count_refined(descending: NDArray[np.float32], most: int) -> int:
    for count in range(0, most, GROUP_UNIT):
        candidates, others = np.split(descending[count:], [GROUP_UNIT])
        if len(others) == 0 or candidates.mean() < _WORTH * others.mean():
            return count
    return most
