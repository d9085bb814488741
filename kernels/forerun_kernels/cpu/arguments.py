"""Tensors as the extension takes them. It trusts what it is given, so everything is checked here."""

import torch
from torch import Tensor

from forerun_kernels.protocol import MAX_DETOUR, Activation, Rows

View = tuple[int, int, int, int]
"""Address, rows, width and row stride."""

# In the order of `Activation::Kind` in csrc/operations.h.
_ACTIVATIONS = ("silu", "gelu", "sigmoid", "clamped")


def view(name: str, tensor: Tensor, rows: int | None = None, width: int | None = None) -> View:
    """A float32 matrix with contiguous columns. A size of None allows any."""
    _check_type(name, tensor, torch.float32)
    shape, strides = tensor.shape, tensor.stride()
    if len(shape) != 2 or rows not in (None, shape[0]) or width not in (None, shape[1]):
        wanted = ", ".join("any" if size is None else str(size) for size in (rows, width))
        raise ValueError(f"{name} has shape {list(shape)}, not [{wanted}]")
    if strides[1] != 1 and shape[1] > 1 and shape[0] > 0:
        raise ValueError(f"the columns of {name} are not contiguous")
    return tensor.data_ptr(), shape[0], shape[1], strides[0]


def address(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    """A contiguous tensor of exactly this type and shape."""
    _check_type(name, tensor, dtype)
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, not {list(shape)}")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} is not contiguous")
    return tensor.data_ptr()


def optional_floats(name: str, tensor: Tensor | None, count: int) -> int:
    return 0 if tensor is None else address(name, tensor, torch.float32, count)


def activation_fields(activation: Activation) -> tuple[int, float, float]:
    if activation.kind not in _ACTIVATIONS:
        raise ValueError(f"an activation is one of {', '.join(_ACTIVATIONS)}, not {activation.kind!r}")
    return _ACTIVATIONS.index(activation.kind), activation.alpha, activation.limit


def places(rows: Rows, count: int) -> tuple[int, ...]:
    tables, width = matrix_shape("block_tables", rows.block_tables)
    return (
        address("positions", rows.positions, torch.int32, count),
        address("sequences", rows.sequences, torch.int32, count),
        address("block_tables", rows.block_tables, torch.int32, tables, width),
        tables,
        width,
        0 if rows.detours is None else address("detours", rows.detours, torch.int32, count, 1 + MAX_DETOUR),
    )


def matrix_shape(name: str, tensor: Tensor) -> tuple[int, int]:
    if tensor.dim() != 2:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, which is not a matrix's")
    return tensor.shape[0], tensor.shape[1]


def _check_type(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype != dtype or not tensor.is_cpu:
        raise ValueError(f"{name} is {tensor.dtype} on {tensor.device}, not {dtype} on the CPU")
