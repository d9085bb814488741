"""Rounding a matrix to 8 or 4 bits, on whatever device holds it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from forerun_kernels.protocol import Columns, Quantized

_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-24, 65504  # float16's
# With 16 values, clipping the extremes often costs less than the coarser grid that would reach them.
_COVERAGES = 1.04, 1.0, 0.96, 0.92, 0.88, 0.83
_TENSORS = "codes", "scales", "zeros"


def quantize(weight: Tensor, bits: int, group_size: int, columns: Columns | None = None) -> Quantized:
    """Of float32 [outputs, inputs]."""
    inputs = weight.shape[1]
    importance = (columns.importance if columns else torch.ones(inputs)).to(weight.device)
    if columns is None or columns.order is None:
        return _round(weight, importance, bits, group_size)[0]
    order = columns.order.to(weight.device, torch.long)
    first, missed = _round(weight[:, order[:inputs]], importance[:inputs], bits, group_size)
    again = order[:inputs].argsort()[order[inputs:]]
    second, _ = _round(missed[:, again], importance[inputs:], bits, group_size)
    return joined([first, second], 1, columns.order.clone())


def joined(parts: Sequence[Quantized], dim: int, order: Tensor | None) -> Quantized:
    codes, scales, zeros = (torch.cat([getattr(part, name) for part in parts], dim) for name in _TENSORS)
    return Quantized(codes, scales, zeros, parts[0].bits, parts[0].group_size, order)


def _round(weight: Tensor, importance: Tensor, bits: int, group_size: int) -> tuple[Quantized, Tensor]:
    """The second is what the codes miss."""
    count, top = weight.shape[1], 2**bits - 1
    groups, costs = (
        pad(each, (0, -count % group_size)).unflatten(-1, (-1, group_size)) for each in (weight, importance)
    )
    scales, zeros = _best_clipped(groups, costs, top) if bits == 4 else _spanning(groups, top, 1)
    # A small scale is a subnormal float16, which would clip the extremes if it were rounded down.
    scales = (scales + _SMALLEST_SCALE / 2).clamp(max=_LARGEST_SCALE).half()
    steps = _steps(groups, scales, zeros, top)
    codes, missed = ((steps + zeros).byte().flatten(1)[:, :count], (groups - steps * scales).flatten(1)[:, :count])
    return Quantized(codes, scales[..., 0], zeros[..., 0].byte(), bits, group_size), missed


def _spanning(groups: Tensor, top: int, coverage: float) -> tuple[Tensor, Tensor]:
    """The scales and zero points of grids over `coverage` of each group's range, which includes 0."""
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    scales = ((high - low) * (coverage / top)).clamp(min=_SMALLEST_SCALE)
    return scales, (top / 2 - (high + low) / 2 / scales).clamp(0, top).round()


def _best_clipped(groups: Tensor, costs: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Each grid's scale is fitted to its codes by weighted least squares, and the one that explains most wins."""
    best_scales, best_zeros = _spanning(groups, top, 1)
    most = torch.zeros_like(best_scales)
    for coverage in _COVERAGES:
        scales, zeros = _spanning(groups, top, coverage)
        steps = _steps(groups, scales, zeros, top)
        cross, square = ((steps * costs * other).sum(-1, keepdim=True) for other in (groups, steps))
        scales = torch.where(square > 0, cross / square, scales)
        better = cross * scales > most
        best_scales, best_zeros = scales.where(better, best_scales), zeros.where(better, best_zeros)
        most = most.maximum(cross * scales)
    return best_scales, best_zeros


def _steps(groups: Tensor, scales: Tensor, zeros: Tensor, top: int) -> Tensor:
    """The nearest value's `code - zero`."""
    return (groups / scales).clamp(-zeros, top - zeros).round()
