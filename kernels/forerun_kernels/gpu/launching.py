"""How kernels are defined and launched, so that one configuration is always one binary."""

import inspect
from collections.abc import Callable
from functools import cache
from subprocess import CalledProcessError
from typing import Any

import numpy as np
import triton

from forerun_kernels.gpu.arithmetic import INTERPRETED
from forerun_kernels.gpu.tiles import Tile
from forerun_kernels.protocol import KernelsUnavailable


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
    try:
        with np.errstate(all="ignore"):  # the interpreter computes with numpy, masked elements included
            function[grid](
                *arguments, num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers, enable_fp_fusion=False
            )
    except (triton.TritonError, RuntimeError, CalledProcessError) as error:
        raise KernelsUnavailable(
            f"Triton {triton.__version__} could not build or launch {function.__name__}: {error}\n"
            "Building takes a C compiler and Python's headers. `python -m benchmarks.gpu` tells more, and "
            "--kernels cpu serves without Triton."
        ) from error


@cache
def has_tensor_memory() -> bool:
    return not INTERPRETED and triton.runtime.driver.active.get_current_target().arch // 10 in (10, 11)


def tiles_over(size: int, tile: int) -> int:
    return -(-size // tile)
