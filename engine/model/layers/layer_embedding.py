"""An embedding of the token for one layer alone. Every rank holds and computes all of it."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from engine.checkpoint import layers
from engine.checkpoint.projections import Cut
from engine.model.layers.context import Context
from engine.model.loader import Loader, Rounding
from forerun_kernels.protocol import Activation, Kernels, Matrix

EMBEDDED = "embedded"  # the buffer in which a pass keeps its first residual stream


@dataclass(frozen=True)
class LayerEmbedding:
    spec: layers.LayerEmbedding
    table: Matrix
    projection: Matrix
    projection_norm: Tensor
    gate: Matrix
    output: Matrix
    sharded = False

    @classmethod
    def load(cls, spec: layers.LayerEmbedding, loader: Loader) -> Self:
        own, table = Cut.of(spec.width), spec.table  # all layers' tables are stored side by side
        columns = Cut(table.stored_outputs, table.start, table.start + spec.width)
        return cls(
            spec,
            loader.table(table.name, Cut.of(loader.vocab), columns),
            loader.matrix([(spec.projection, own)], loader.hidden),
            loader.norm(replace(spec.projection_norm, factor=0.5**0.5), spec.width),
            loader.matrix([(spec.gate, own)], loader.hidden),
            loader.matrix([(spec.output, loader.hidden)], own),
        )

    @property
    def readers(self) -> tuple[Matrix, ...]:
        return (self.gate,)

    def rounded(self, rounding: Rounding, kernels: Kernels[Any, Any]) -> Self:
        """A pass reads only a row of the table, so a rounded one would cost memory and save no time."""
        projection, gate, output = map(rounding, (self.projection, self.gate, self.output))
        return replace(self, projection=projection, gate=gate, output=output)

    def run(self, context: Context, x: Tensor, out: Tensor, add: bool) -> None:
        kernels, width, hidden = context.kernels, self.spec.width, x.shape[1]
        own, spare = context.buffer("layer embedding", width), context.buffer("layer gate", width)
        kernels.linear(context.buffer(EMBEDDED, hidden), self.projection, spare)
        kernels.scale(spare, hidden**-0.5, spare)
        context.norm(spare, self.projection_norm, own)
        kernels.embed(self.table, context.batch.tokens, spare)
        kernels.scale(spare, (width / 2) ** 0.5, own, add=True)
        kernels.linear(x, self.gate, spare)
        kernels.glu(spare, own, own, Activation(*self.spec.activation))
        kernels.linear(own, self.output, out, add)
