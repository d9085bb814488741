"""A quick check that a back end works on this hardware, before it serves."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from forerun_kernels.protocol import Kernels
from forerun_kernels.self_check.cases import ROWS, Case

_PARTS = slice(ROWS - 1, ROWS), slice(1, 4), slice(4, 11)
# Of a row's length. Rounding inputs to 8 bits costs a sixth of this, and a misplaced lane or strip many times as much.
_TOLERANCE = 0.05


class CheckFailed(Exception):
    pass


def check_kernels(kernels: Kernels[Any, Any], oracle: Kernels[Any, Any], cases: Iterable[Case]) -> None:
    """Raises CheckFailed if the kernels' results are far from the oracle's, or depend on the batch."""
    for name, prepare in cases:
        run = prepare(kernels)
        whole, expected = run(slice(ROWS)).numpy(), prepare(oracle)(slice(ROWS)).numpy()
        if not np.isfinite(whole).all():
            raise CheckFailed(f"{name} gives results that are not finite")
        error = (np.linalg.norm(whole - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
        if error > _TOLERANCE:
            raise CheckFailed(f"{name} differs by {error:.0%} from that of {oracle.description}")
        if any(run(part).numpy().tobytes() != whole[part].tobytes() for part in _PARTS):
            raise CheckFailed(f"{name} gives a row other bits in another batch")
