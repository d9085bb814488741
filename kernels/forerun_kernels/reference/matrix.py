"""Weight matrices, kept as they were given."""

from dataclasses import dataclass

import torch
from torch import Tensor

from forerun_kernels.protocol import Minifloats, Quantized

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
