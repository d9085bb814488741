"""A `SampleRow` as the extension takes it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun_kernels.sampling import NO_TOKEN, SampleRow, SampleRule, noise_key

_NO_LOGPROBS = -1


def native_row(row: SampleRow, width: int) -> tuple[object, ...]:
    """The fields of `SampleRow` in csrc/sampler.h, for logits of this width. They point into `row`'s arrays."""
    rule = row.rule
    _check_rule(rule, width)
    pending = () if rule.history is None else tuple(row.pending)
    if not all(0 <= token < rule.vocab for token in pending):
        raise IndexError(f"a pending token is outside the vocabulary of {rule.vocab}")
    if row.given is not None and not 0 <= row.given < width:
        raise IndexError(f"the given token {row.given} is outside the {width} logits")
    adjustments = (
        rule.vocab,
        _address("bias", rule.bias, np.float32, rule.vocab),
        _address("history", rule.history, np.int32, rule.vocab),
        _address("mask", row.mask, np.int32, -(-rule.vocab // 32)),
        rule.repetition_penalty,
        rule.presence_penalty,
        rule.frequency_penalty,
    )
    return (
        adjustments,
        pending,
        rule.temperature,
        min(rule.top_k, width),
        rule.top_p,
        rule.min_p,
        noise_key(rule.seed, row.position) if rule.temperature else 0,
        _NO_LOGPROBS if row.logprobs is None else min(row.logprobs, width),
        NO_TOKEN if row.given is None else row.given,
    )


def _check_rule(rule: SampleRule, width: int) -> None:
    if not 0 < rule.vocab <= width:
        raise ValueError(f"a vocabulary of {rule.vocab} does not fit {width} logits")
    if not 0 <= rule.temperature < math.inf:
        raise ValueError(f"temperature must be finite and not negative, not {rule.temperature}")
    if not (0 <= rule.top_p <= 1 and 0 <= rule.min_p <= 1):
        raise ValueError(f"top_p and min_p must be from 0 to 1, not {rule.top_p} and {rule.min_p}")


def _address(name: str, array: NDArray[Any] | None, dtype: type, length: int) -> int:
    if array is None:
        return 0
    if array.dtype != dtype or array.ndim != 1 or len(array) < length or not array.flags.c_contiguous:
        raise ValueError(f"{name} must be {length} contiguous {dtype.__name__}, not {array.dtype} {list(array.shape)}")
    return array.ctypes.data
