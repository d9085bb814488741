"""Cuts and stacks quantized matrices without rounding again."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.errors import StartupError
from forerun_kernels.protocol import Minifloats, Quantized

GROUP_UNIT = 32  # the kernels' groups are multiples of this, except those of 4-bit floats
_FP4_GROUP_UNIT = 16

Codes = Quantized | Minifloats


def form(weight: Tensor | Codes) -> str:
    """What matrices must have in common to run as one."""
    if isinstance(weight, Tensor):
        return "unquantized"
    return f"{'int' if isinstance(weight, Quantized) else 'fp'}{weight.bits} in groups of {weight.group_size}"


def stack(parts: Sequence[Codes]) -> Codes:
    """Projections of one input and one form as one matrix. GPTQ orders columns by that input, so all of them alike."""
    first = parts[0]
    if len(parts) == 1:
        return first
    orders = [_order(part) for part in parts if isinstance(part, Quantized)]
    if not all(torch.equal(order, orders[0]) for order in orders):
        raise StartupError("Projections of one input have different g_idx in this checkpoint, which is not supported.")
    joined: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in parts]) for name in _by_output(first)}
    return replace(first, **joined)


def take_outputs(weight: Codes, rows: slice | Tensor) -> Codes:
    return replace(weight, **{name: getattr(weight, name)[rows] for name in _by_output(weight)})


def take_inputs(weight: Codes, start: int, end: int) -> Codes:
    if isinstance(weight, Minifloats):
        return _take_minifloat_inputs(weight, start, end)
    order = _order(weight)
    kept = ((order >= start) & (order < end)).nonzero()[:, 0]
    codes, groups = _columns(weight.codes, kept), kept // weight.group_size
    return regroup(codes, weight.scales, weight.zeros, weight.bits, groups, order[kept] - start)


def regroup(codes: Tensor, scales: Tensor, zeros: Tensor, bits: int, groups: Tensor, inputs: Tensor) -> Quantized:
    """Bring each group's columns together, given the group and the input of every column of `codes`.

    Unequal groups, as in a shard, are filled up with zero weights to whole units, and cut to one size.
    """
    present, counts = groups.unique(return_counts=True)
    filled = counts + -counts % GROUP_UNIT
    size = math.gcd(*filled[:-1].tolist()) or int(filled[-1])
    filled[-1] = counts[-1]  # the last group may be short
    owner = torch.repeat_interleave(filled)  # of each new column, as an index into `present`
    place = torch.arange(len(owner)) - (filled.cumsum(0) - filled)[owner]
    padding = place >= counts[owner]
    source = groups.argsort(stable=True)[(counts.cumsum(0) - counts)[owner] + place.masked_fill(padding, 0)]
    group, codes, order = present[owner], _columns(codes, source), inputs[source]
    if padding.any():
        codes[:, padding] = zeros[:, group[padding]]
    kept = group[::size]
    return Quantized(codes, scales[:, kept], zeros[:, kept], bits, size, None if _is_run(order, 0) else order.int())


def _take_minifloat_inputs(weight: Minifloats, start: int, end: int) -> Minifloats:
    """A cut inside a group makes all groups smaller, so that none of them spans two scales."""
    stored = size = weight.group_size
    if start // stored != (end - 1) // stored:
        size = math.gcd(stored, start)
    if size % (unit := GROUP_UNIT if weight.bits == 8 else _FP4_GROUP_UNIT):
        raise StartupError(
            f"A rank's part of a matrix of {form(weight)} begins at input {start}, which is no multiple of {unit}; "
            "use another number of ranks."
        )
    scales = weight.scales[:, torch.arange(start, end, size) // stored]
    return replace(weight, codes=weight.codes[:, start:end], scales=scales, group_size=size)


def _by_output(weight: Codes) -> tuple[str, ...]:
    """The fields that have a row for each output."""
    return "codes", "scales", "zeros" if isinstance(weight, Quantized) else "row_scales"


def _order(weight: Quantized) -> Tensor:
    return torch.arange(weight.inputs) if weight.order is None else weight.order.long()


def _is_run(index: Tensor, start: int) -> bool:
    return torch.equal(index, torch.arange(start, start + len(index)))


def _columns(codes: Tensor, index: Tensor) -> Tensor:
    """codes[:, index], with no copy if they are adjacent."""
    start = int(index[0])
    return codes[:, start : start + len(index)] if _is_run(index, start) else codes[:, index]
