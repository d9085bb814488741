"""A batch's `SampleRow`s as the tables that the sampler's kernels read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from forerun_kernels.gpu.resident import Resident
from forerun_kernels.sampling import SampleRow, noise_key
from forerun_kernels.transfer import upload

# The columns of `Rules.integers`. BIAS and HISTORY are offsets into `Rules.resident`, and MASK and PENDING into
# `Rules.arrays`. What is absent is negative.
VOCAB, KEY, TOP_K, GIVEN, BIAS, HISTORY, MASK, PENDING, PENDING_COUNT, INTEGERS = map(tl.constexpr, range(10))
# The columns of `Rules.reals`. FLOOR is how far below the largest logit a survivor may lie.
TEMPERATURE, TOP_P, FLOOR, REPETITION, PRESENCE, FREQUENCY, REALS = map(tl.constexpr, range(7))


class Rules(NamedTuple):
    integers: Tensor  # int64 [rows, INTEGERS]
    reals: Tensor  # float64 [rows, REALS]
    arrays: Tensor  # int32: every mask and list of pending tokens
    resident: Tensor  # int32: the bits of every bias and history


def upload_rules(rows: Sequence[SampleRow], resident: Resident) -> Rules:
    resident.update(row.rule for row in rows)
    arrays, device = _Arrays(), resident.table.device
    integers = np.array([_integers(row, arrays, resident) for row in rows], np.int64)
    reals = np.array([_reals(row) for row in rows], np.float64)
    return Rules(
        upload(integers, device), upload(reals, device), upload(np.concatenate(arrays.parts), device), resident.table
    )


def is_ranked(row: SampleRow) -> bool:
    """Whether top-k or top-p applies."""
    rule = row.rule
    return rule.temperature > 0 and (0 < rule.top_k < rule.vocab or rule.top_p < 1)


class _Arrays:
    """Arrays laid end to end. One that several rows share, as a grammar's mask, travels once."""

    def __init__(self) -> None:
        self.parts = [np.zeros(1, np.int32)]
        self._size = 1
        self._offsets: dict[int, int] = {}

    def offset(self, array: NDArray[np.int32] | None) -> int:
        if array is None:
            return -1
        if id(array) not in self._offsets:  # `parts` keeps the array alive, and so its id its own
            self._offsets[id(array)] = self._size
            self.parts.append(array)
            self._size += len(array)
        return self._offsets[id(array)]


def _integers(row: SampleRow, arrays: _Arrays, resident: Resident) -> tuple[int, ...]:
    rule = row.rule
    key = noise_key(rule.seed, row.position)
    pending = np.array(row.pending, np.int32) if len(row.pending) else None
    offsets = *resident.offsets(rule), arrays.offset(row.mask), arrays.offset(pending)
    top_k = rule.top_k if 0 < rule.top_k < rule.vocab else rule.vocab
    given = -1 if row.given is None else row.given
    return rule.vocab, key - (key >> 63 << 64), top_k, given, *offsets, len(row.pending)


def _reals(row: SampleRow) -> tuple[float, ...]:
    rule = row.rule
    floor = rule.temperature * math.log(rule.min_p) if rule.temperature > 0 and rule.min_p > 0 else -math.inf
    return rule.temperature, rule.top_p, floor, rule.repetition_penalty, rule.presence_penalty, rule.frequency_penalty
