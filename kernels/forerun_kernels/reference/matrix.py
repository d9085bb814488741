"""Weight matrices, kept as they were given, and their rounding to a few bits."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from forerun_kernels.protocol import Minifloats, Quantized

_SMALLEST_SCALE = 2.0**-24  # float16's
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # by the three bits below the sign


@dataclass(frozen=True)
class PlainMatrix:
    weight: Tensor | Quantized | Minifloats
    bias: Tensor | None  # float32

    @property
    def outputs(self) -> int:
        return self._parts[0].shape[0]

    @property
    def inputs(self) -> int:
        return self.weight.inputs if isinstance(self.weight, Quantized) else self._parts[0].shape[1]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts) + (0 if self.bias is None else self.bias.nbytes)

    @property
    def _parts(self) -> tuple[Tensor, ...]:
        weight = self.weight
        if isinstance(weight, Minifloats):
            return weight.codes, weight.scales, weight.row_scales
        return (weight.codes, weight.scales, weight.zeros) if isinstance(weight, Quantized) else (weight,)

    def widened(self) -> Tensor:
        """float32 [outputs, inputs]."""
        return self.weight.float() if isinstance(self.weight, Tensor) else dequantize(self.weight)


def quantize(weight: Tensor, bits: int, group_size: int) -> Quantized:
    """Round float32 [outputs, inputs] to the nearest of `2 ** bits` even steps that span each group and zero."""
    outputs, inputs = weight.shape
    largest_code = 2**bits - 1
    groups = pad(weight, (0, -inputs % group_size)).view(outputs, -1, group_size)
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    scales = ((high - low) / largest_code).clamp(min=_SMALLEST_SCALE).half()
    zeros = (-low / scales).round().clamp(0, largest_code)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, largest_code)
    return Quantized(codes.flatten(1)[:, :inputs].byte(), scales, zeros.byte(), bits, group_size)


def dequantize(weight: Quantized | Minifloats) -> Tensor:
    """float32 [outputs, inputs]."""
    group = torch.arange(weight.codes.shape[1]) // weight.group_size
    if isinstance(weight, Minifloats):
        return _values(weight) * weight.scales.float()[:, group] * weight.row_scales[:, None]
    columns = (weight.codes.float() - weight.zeros.float()[:, group]) * weight.scales.float()[:, group]
    if weight.order is None:
        return columns
    return torch.zeros(len(columns), weight.inputs).index_add_(1, weight.order.long(), columns)


def _values(weight: Minifloats) -> Tensor:
    if weight.bits == 8:
        return weight.codes.view(torch.float8_e4m3fn).float()
    sizes = torch.tensor(_E2M1)
    return torch.cat([sizes, -sizes])[weight.codes.long()]
