"""The back ends by name. Each is imported only when it is asked for."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch

from forerun_kernels.protocol import Kernels, KernelsUnavailable


def _auto(threads: int | None, graphs: bool) -> Kernels[Any, Any]:
    return (_triton if torch.cuda.is_available() else _cpu)(threads, graphs)


def _cpu(threads: int | None, graphs: bool) -> Kernels[Any, Any]:
    try:
        from forerun_kernels.cpu import CpuKernels

        return CpuKernels(threads)
    except ImportError as error:
        raise KernelsUnavailable(
            f"The C++ kernels cannot be loaded ({error}); "
            "build them by running `pip install -e .` in forerun's checkout, with a C++ compiler installed."
        ) from error


def _triton(threads: int | None, graphs: bool) -> Kernels[Any, Any]:
    try:
        from forerun_kernels.gpu import TritonKernels
    except ImportError as error:
        raise KernelsUnavailable(
            f"The Triton kernels cannot be loaded ({error}); "
            "install a CUDA build of torch, which brings Triton, or use --kernels cpu."
        ) from error
    return TritonKernels(graphs)


def _reference(threads: int | None, graphs: bool) -> Kernels[Any, Any]:
    from forerun_kernels.reference import ReferenceKernels

    return ReferenceKernels()


BACK_ENDS: Mapping[str, Callable[[int | None, bool], Kernels[Any, Any]]] = MappingProxyType(
    {"auto": _auto, "cpu": _cpu, "triton": _triton, "reference": _reference}
)


def load_kernels(name: str = "auto", threads: int | None = None, graphs: bool = True) -> Kernels[Any, Any]:
    """Start a back end. One that is missing is an error, never a reason to take a slower one.

    `threads` is for the CPU, and `graphs` for a GPU.
    """
    if name not in BACK_ENDS:
        raise KernelsUnavailable(f"There are no kernels called {name!r}; choose one of {', '.join(BACK_ENDS)}.")
    return BACK_ENDS[name](threads, graphs)
