"""Puts a rank's part of stored tensors into a back end's layout."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from engine.checkpoint.layers import Norm, Projection
from engine.checkpoint.projections import Cut, Expert, Outputs, Projections, Weight
from engine.checkpoint.quantized import form
from engine.errors import StartupError
from engine.model.shard import Shard
from forerun_kernels.protocol import Kernels, Matrix, Minifloats, Quantized

GROUP_SIZES: Mapping[int, int] = MappingProxyType({8: 128, 4: 32})
"""Inputs that share a scale, by bits a weight, where nothing is known of those inputs."""

Rounding = Callable[[Matrix], Matrix]


def round_matrix(matrix: Matrix, kernels: Kernels[Any, Any], bits: int) -> Matrix:
    return kernels.quantize(matrix, bits, GROUP_SIZES[bits])


def rounded_bytes(matrix: Matrix, bits: int) -> int:
    """Of what `round_matrix` gives: codes, a scale and a zero point for each group, and a bias."""
    return matrix.outputs * (matrix.inputs * bits // 8 + -(-matrix.inputs // GROUP_SIZES[bits]) * 3 + 4)


@dataclass(frozen=True)
class Loader:
    projections: Projections
    kernels: Kernels[Any, Any]
    shard: Shard
    rounding: Rounding | None = None  # of the layers' matrices
    table_rounding: Rounding | None = None  # of the tables that layers look tokens up in
    _expert_forms: dict[str, str] = field(default_factory=dict)  # by projection

    @property
    def hidden(self) -> Cut:
        return Cut.of(self.projections.spec.hidden)

    @property
    def vocab(self) -> int:
        return self.projections.spec.vocab

    def read(self, name: str, *shape: int) -> Tensor:
        """float32, to be cut or changed and then given to `keep`."""
        return self.projections.checkpoint.read(name, shape).float()

    def keep(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.kernels.device, copy=True, memory_format=torch.contiguous_format)

    def norm(self, norm: Norm, width: int) -> Tensor:
        stored = torch.ones(width) if norm.tensor is None else self.read(norm.tensor, width)
        return self.keep((stored + norm.offset) * norm.factor)

    def optional_norm(self, norm: Norm | None, width: int) -> Tensor | None:
        return self.norm(norm, width) if norm else None

    def matrix(self, outputs: Outputs, inputs: Cut, expert: Expert | None = None, exact: bool = False) -> Matrix:
        """An `exact` one is never rounded."""
        weight = self.projections.weight(outputs, inputs, expert)
        if expert:
            self._check_expert(outputs[0][0].name, expert, weight)
        # Where the inputs are shared out the ranks' results are added up, so only one of them adds the bias.
        bias = self.projections.bias(outputs, expert) if inputs.start == 0 else None
        return self._pack(weight, bias, None if exact else self.rounding)

    def table(self, name: str, tokens: Cut, columns: Cut) -> Matrix:
        """A matrix whose rows are looked up."""
        stored = self.projections.spec.stored_vocab
        weight = self.projections.weight([(Projection(name, stored_outputs=stored, run=stored), tokens)], columns)
        if isinstance(weight, Minifloats) or (isinstance(weight, Quantized) and weight.order is not None):
            raise StartupError(f"{name} is an embedding, which may be quantized only to integers without act-order.")
        return self._pack(weight, None, self.table_rounding)

    def _pack(self, weight: Weight, bias: Tensor | None, rounding: Rounding | None) -> Matrix:
        matrix = self.kernels.pack(weight, bias)
        return rounding(matrix) if rounding else matrix

    def _check_expert(self, projection: str, expert: Expert, weight: Weight) -> None:
        name = projection.format(expert.number)
        if isinstance(weight, Quantized) and weight.order is not None:
            raise StartupError(
                f"The quantization groups of {name} are not runs of 32 inputs, as experts need; use a checkpoint "
                "without act-order, or another number of ranks."
            )
        if (first := self._expert_forms.setdefault(projection, form(weight))) != form(weight):
            raise StartupError(
                f"{name} is {form(weight)}, but must be like the layer's first expert, which is {first}."
            )
