"""Which instruction set serves: the one that the user names, or else the fastest that passes its check."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch

from forerun_kernels.protocol import Kernels, KernelsUnavailable
from forerun_kernels.self_check import CheckFailed, check_kernels
from forerun_kernels.self_check.cases import Case, Cases

logger = logging.getLogger("forerun")

VARIABLE = "FORERUN_CPU_ISA"
_PORTABLE = "portable"

Start = Callable[[int, str], Kernels[Any, Any]]
"""Makes a back end from a number of threads and an instruction set."""


def choose_instruction_set(supported: Sequence[str], start: Start) -> str:
    """`supported` has the fastest first. Those after the portable one are taken only by name."""
    if named := os.environ.get(VARIABLE, "").strip().lower():
        if named not in supported:
            raise KernelsUnavailable(f"{VARIABLE} is {named!r}, but this processor runs only {', '.join(supported)}.")
        if fault := _fault_of(named, start):
            raise KernelsUnavailable(f"{VARIABLE} names the {named} kernels, which cannot be used here: {fault}.")
        return named
    for isa, following in pairwise(supported[: supported.index(_PORTABLE) + 1]):
        if not (fault := _fault_of(isa, start)):
            return isa
        logger.warning("The %s kernels cannot be used here: %s. Falling back to %s.", isa, fault, following)
    return _PORTABLE


@cache
def _fault_of(isa: str, start: Start) -> str | None:
    if isa == _PORTABLE:
        return None
    try:
        check_kernels(start(1, isa), start(1, _PORTABLE), _cases())
    except (CheckFailed, RuntimeError) as error:
        return str(error)
    return None


def _cases() -> Iterator[Case]:
    """Of the kernels that have primitives of their own in each instruction set."""
    cases = Cases()
    yield from cases.product(torch.bfloat16)
    yield from cases.product(torch.float16)
    yield from cases.quantized_products()
    yield from cases.experts(torch.bfloat16)
    yield from cases.attention(torch.bfloat16)
