"""Sums and transcendental functions whose bits depend on their operands alone.

IEEE 754 fixes the result of an elementwise +, -, *, / or square root, however it is vectorised. It fixes
neither the order of a library's sum nor the last bit of its `exp`, which may differ between the vector
loop and its scalar tail.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]


def total(terms: Floats) -> Floats:
    """Sum over the first axis by folding it in half, in an order that only its length decides."""
    while len(terms) > 1:
        half = len(terms) // 2
        folded = terms[:half] + terms[half : 2 * half]
        if len(terms) % 2:
            folded[-1] += terms[-1]
        terms = folded
    return terms[0]


def exp(x: Floats) -> Floats:
    """For x <= 0, so that nothing overflows."""
    return _one_by_one(math.exp, x)


def log(x: Floats) -> Floats:
    return _one_by_one(math.log, x)


def sigmoid(x: Floats) -> Floats:
    decay = exp(-np.abs(x))
    return np.where(x < 0, decay, 1) / (1 + decay)


def softplus(x: Floats) -> Floats:
    return np.maximum(x, 0) + _one_by_one(math.log1p, exp(-np.abs(x)))


def tanh(x: Floats) -> Floats:
    return _one_by_one(math.tanh, x)


def softmax(scores: Floats) -> Floats:
    """Over the first axis."""
    weights = exp(scores - scores.max(axis=0))
    return weights / total(weights)


def _one_by_one(function: Callable[[float], float], x: Floats) -> Floats:
    return np.fromiter(map(function, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)
