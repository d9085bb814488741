"""How kernels are defined and launched, so that one configuration is always one binary."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import triton

from forerun_kernels.gpu.tiles import Tile


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, specialized only on its constants (in capitals) and on the pointers named, which are aligned.

    Left alone, Triton compiles anew for an integer of 1 or a multiple of 16, and for each pointer's alignment.
    Such variants may order a sum differently, and the batch would choose among them.
    """

    def define(function: Callable[..., None]) -> Any:
        names = inspect.signature(function).parameters
        return triton.jit(
            function, do_not_specialize=[name for name in names if name.islower() and name not in aligned]
        )

    return define


def launch(function: Any, grid: tuple[int, ...], tile: Tile, *arguments: object) -> None:
    """Multiplications and additions stay unfused, so that each rounds as written wherever the compiler puts it."""
    with np.errstate(all="ignore"):  # the interpreter computes with numpy, masked elements included
        function[grid](*arguments, num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False)


def tiles_over(size: int, tile: int) -> int:
    return -(-size // tile)
