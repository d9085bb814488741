"""Packed matrices, experts and KV caches. Their memory belongs to the extension, and is freed with their handle."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun_kernels.cpu.arguments import address, matrix_shape
from forerun_kernels.protocol import Columns, Minifloats, Quantized

# In the order of `Format` in csrc/operations.h.
_FLOAT_FORMATS = (torch.bfloat16, torch.float16, torch.float32)
_CODE_FORMATS = (8, 4)
_E4M3, _E2M1_16, _E2M1_32 = 5, 6, 7

_STRIP = 32  # as `kStrip`
# A product keeps whole groups in the L1 cache, so longer ones are cut up, with their scale repeated.
_MOST_E4M3_STRIPS = 8


@dataclass(frozen=True)
class CpuMatrix:
    handle: object
    nbytes: int
    isa: str  # each instruction set has its own layout
    outputs: int
    inputs: int
    format: int
    group_size: int  # the inputs that share a header, or 0 for plain floats
    order: Tensor | None = None  # as in `Quantized`

    @property
    def quantized(self) -> bool:
        return self.format >= len(_FLOAT_FORMATS)

    @property
    def minifloats(self) -> bool:
        return self.format >= _E4M3


@dataclass(frozen=True)
class CpuExperts:
    """The handle holds only the addresses of the matrices, which `gate_ups` and `downs` keep alive."""

    handle: object
    isa: str
    gate_ups: tuple[CpuMatrix, ...]
    downs: tuple[CpuMatrix, ...]


@dataclass(frozen=True)
class CpuCache:
    handle: object
    isa: str
    width: int  # kv_heads * head_dim
    head_dim: int


def float_format(dtype: torch.dtype) -> int:
    if dtype not in _FLOAT_FORMATS:
        raise ValueError(f"weights and caches are bfloat16, float16 or float32, not {dtype}")
    return _FLOAT_FORMATS.index(dtype)


def cache_format(dtype: torch.dtype) -> int:
    return _E4M3 if dtype == torch.float8_e4m3fn else float_format(dtype)


def code_format(bits: int, group_size: int) -> int:
    if bits not in _CODE_FORMATS:
        raise ValueError(f"quantized weights have 4 or 8 bits, not {bits}")
    if not 0 < group_size < 2**31 or group_size % 32:
        raise ValueError(f"group_size must be a positive multiple of 32, not {group_size}")
    return len(_FLOAT_FORMATS) + _CODE_FORMATS.index(bits)


def check_experts(gate_ups: Sequence[CpuMatrix], downs: Sequence[CpuMatrix]) -> None:
    if not 0 < len(gate_ups) == len(downs):
        raise ValueError(f"{len(gate_ups)} gate_ups and {len(downs)} downs are not one of each for some experts")
    hidden, width = downs[0].outputs, downs[0].inputs
    for name, matrices, shape in ("gate_ups", gate_ups, (2 * width, hidden)), ("downs", downs, (hidden, width)):
        if any(matrix.order is not None for matrix in matrices):
            raise ValueError("an expert's columns cannot have an order")
        if any((matrix.outputs, matrix.inputs) != shape for matrix in matrices):
            raise ValueError(f"{name} do not all have shape {list(shape)}")
        if len({(matrix.format, matrix.group_size) for matrix in matrices}) > 1:
            raise ValueError(f"{name} differ in format or group size")


def own_order(weight: Quantized) -> Tensor | None:
    """A checked copy, so that nothing can change it afterwards."""
    if weight.order is None:
        return None
    order = weight.order.clone(memory_format=torch.contiguous_format)
    address("order", order, torch.int32, weight.codes.shape[1])
    if order.min() < 0:
        raise ValueError("order names a negative input")
    return order


def refining_order(columns: Columns, inputs: int, group_size: int) -> Tensor | None:
    """Likewise."""
    if columns.order is None:
        return None
    order = columns.order.clone(memory_format=torch.contiguous_format)
    address("order", order, torch.int32, order.numel())
    first, again = order[:inputs].tolist(), order[inputs:].tolist()
    if sorted(first) != list(range(inputs)) or len(set(again).intersection(first)) < len(again):
        raise ValueError("order must name every input once, and then only some of them once more")
    if inputs % group_size:
        raise ValueError(f"with an order, {inputs} inputs must be whole groups of {group_size}")
    return order


def _minifloat_layout(weight: Minifloats, inputs: int) -> tuple[int, int]:
    """The format, and the inputs that share a header."""
    size = weight.group_size
    if weight.bits == 4 and size in (16, 32):
        return _E2M1_16 if size == 16 else _E2M1_32, _STRIP
    if weight.bits != 8 or size <= 0 or size % _STRIP:
        raise ValueError(f"minifloats of {weight.bits} bits cannot have groups of {size}")
    sizes = (strips * _STRIP for strips in range(_MOST_E4M3_STRIPS, 0, -1))
    return _E4M3, next(part for part in sizes if size % part == 0 or size >= inputs)


class Unpacked:
    """Contiguous weights and their bias, kept alive while the extension packs them."""

    def __init__(self, weight: Tensor | Quantized | Minifloats, bias: Tensor | None) -> None:
        self._tensors: list[Tensor] = []
        self.outputs, self.columns = matrix_shape("weight", weight if isinstance(weight, Tensor) else weight.codes)
        if self.outputs == 0 or self.columns == 0:
            raise ValueError("weight is empty")
        if isinstance(weight, Quantized):
            self.format, self.group_size = code_format(weight.bits, weight.group_size), weight.group_size
            parts = self._quantized_parts(weight)
        elif isinstance(weight, Minifloats):
            self.format, self.group_size = _minifloat_layout(weight, self.columns)
            parts = self._minifloat_parts(weight)
        else:
            self.format, self.group_size = float_format(weight.dtype), 0
            parts = self._hold("weight", weight, weight.dtype, self.columns), 0, 0, 0
        self.addresses = *parts, 0 if bias is None else self._hold("bias", bias.float(), torch.float32)

    def _quantized_parts(self, weight: Quantized) -> tuple[int, int, int, int]:
        groups = -(-self.columns // weight.group_size)
        codes, scales = self._codes(weight), self._hold("scales", weight.scales, torch.float16, groups)
        return codes, scales, self._hold("zeros", weight.zeros, torch.uint8, groups), 0

    def _minifloat_parts(self, weight: Minifloats) -> tuple[int, int, int, int]:
        codes, dtype = self._codes(weight), torch.float32 if weight.bits == 8 else torch.bfloat16
        scales = self._hold("scales", weight.scales, dtype, -(-self.columns // weight.group_size))
        if weight.bits == 8 and self.group_size != weight.group_size:
            groups = torch.arange(0, self.columns, self.group_size) // weight.group_size
            scales = self._hold("scales", weight.scales[:, groups], dtype, len(groups))
        return codes, scales, 0, self._hold("row_scales", weight.row_scales, torch.float32)

    def _codes(self, weight: Quantized | Minifloats) -> int:
        codes = self._hold("codes", weight.codes, torch.uint8, self.columns)
        if weight.bits < 8 and int(weight.codes.max()) >> weight.bits:
            raise ValueError(f"codes do not fit in {weight.bits} bits")
        return codes

    def _hold(self, name: str, tensor: Tensor, dtype: torch.dtype, *width: int) -> int:
        self._tensors.append(tensor.contiguous())
        return address(name, self._tensors[-1], dtype, self.outputs, *width)
