"""Reads projections as they are stored, and cuts and stacks them without rounding again."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from engine.checkpoint import quantized
from engine.checkpoint.formats import read_quantized
from engine.checkpoint.formats.stored import Expert, StoredMatrix
from engine.checkpoint.layers import Projection
from engine.checkpoint.scales import ScaleRounding
from engine.checkpoint.spec import ModelSpec
from engine.checkpoint.tensors import Checkpoint
from engine.errors import StartupError
from forerun_kernels.protocol import Quantized

Weight = Tensor | quantized.Codes


class Cut(NamedTuple):
    """What a rank keeps of one side of a projection."""

    size: int
    start: int
    stop: int

    @classmethod
    def of(cls, size: int, kept: range | None = None, unit: int = 1) -> "Cut":
        kept = range(size) if kept is None else kept
        return cls(size * unit, kept.start * unit, kept.stop * unit)

    @property
    def width(self) -> int:
        return self.stop - self.start


Outputs = Sequence[tuple[Projection, Cut]]
"""Projections of one input, which run as one matrix."""


@dataclass(frozen=True)
class Projections:
    spec: ModelSpec
    checkpoint: Checkpoint
    staging: Tensor  # reused, because malloc keeps the memory of many passing copies
    rounding: ScaleRounding = field(default_factory=ScaleRounding)

    def holds(self, projection: Projection) -> bool:
        """Of an expert's projection, in any format."""
        return self.checkpoint.has_prefix(projection.name.format(0))

    def weight(self, outputs: Outputs, inputs: Cut, expert: Expert | None = None) -> Weight:
        """A plain weight is contiguous, in the model's dtype, and valid until the next call."""
        stored = {each.name: (each, each.stored_outputs or cut.size) for each, cut in outputs}
        wholes = {name: self._whole(*what, inputs.size, expert) for name, what in stored.items()}
        parts = [(wholes[projection.name], _rows(projection, cut)) for projection, cut in outputs]
        plain = [whole[rows, inputs.start : inputs.stop] for whole, rows in parts if isinstance(whole, Tensor)]
        if len(plain) == len(parts):
            return self._stack(plain)
        if plain:
            raise StartupError(f"{self.spec.source} quantizes only some of {', '.join(stored)}, which run as one.")
        if len(forms := dict.fromkeys(map(quantized.form, wholes.values()))) > 1:
            raise StartupError(
                f"{self.spec.source} has {', '.join(stored)}, which run as one, as {' and '.join(forms)}."
            )
        joined = quantized.stack([quantized.take_outputs(w, rows) for w, rows in parts if not isinstance(w, Tensor)])
        return quantized.take_inputs(joined, inputs.start, inputs.stop) if inputs.width < inputs.size else joined

    def bias(self, outputs: Outputs, expert: Expert | None = None) -> Tensor | None:
        if not outputs[0][0].bias:
            return None
        parts = []
        for projection, cut in outputs:
            size = projection.stored_outputs or cut.size
            if expert and projection.stacked:
                whole = self.checkpoint.read(f"{projection.name}_bias", (expert.of, size))[expert.number]
            else:
                whole = self.checkpoint.read(f"{_module(projection, expert)}.bias", (size,))
            parts.append(whole[_rows(projection, cut)])
        return torch.cat(parts).float()

    def _whole(self, projection: Projection, outputs: int, inputs: int, expert: Expert | None) -> Weight:
        """A plain weight is a view of a mapped file, so the other ranks' parts are never read."""
        among = expert if projection.stacked else None
        name, transposed = _module(projection, expert), projection.stacked == "columns"
        stored = StoredMatrix(self.checkpoint, name, outputs, inputs, among, transposed)
        codes = self.spec.quantization and read_quantized(stored, self.spec.quantization)
        return self.rounding.to_float16(name, codes) if isinstance(codes, Quantized) else codes or stored.plain()

    def _stack(self, parts: list[Tensor]) -> Tensor:
        if len(parts) == 1 and parts[0].dtype == self.staging.dtype and parts[0].is_contiguous():
            return parts[0]
        return torch.cat(parts, out=self.staging.resize_(sum(map(len, parts)), parts[0].shape[1]))


def _module(projection: Projection, expert: Expert | None) -> str:
    return projection.name.format(expert.number) if expert else projection.name


def _rows(projection: Projection, cut: Cut) -> slice | Tensor:
    """Where the kept outputs are stored."""
    if not projection.run:
        return slice(projection.start + cut.start, projection.start + cut.stop)
    kept = torch.arange(cut.start, cut.stop)
    return projection.start + kept // projection.run * projection.stride + kept % projection.run
