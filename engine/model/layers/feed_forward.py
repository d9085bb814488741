"""The dense feed-forward. Ranks share out its width."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from engine.checkpoint import layers
from engine.checkpoint.projections import Cut, Expert
from engine.model.layers.context import Context
from engine.model.loader import Loader, Rounding
from forerun_kernels.protocol import Activation, Kernels, Matrix


def load_gated(stored: layers.Gated, width: int, loader: Loader, expert: Expert | None = None) -> tuple[Matrix, Matrix]:
    inner = Cut.of(width, loader.shard.part(width))
    gate_up = loader.matrix([(stored.gate, inner), (stored.up, inner)], loader.hidden, expert)
    return gate_up, loader.matrix([(stored.down, loader.hidden)], inner, expert)


@dataclass(frozen=True)
class FeedForward:
    spec: layers.FeedForward
    gate_up: Matrix
    down: Matrix
    sharded = True

    @classmethod
    def load(cls, spec: layers.FeedForward, loader: Loader) -> Self:
        return cls(spec, *load_gated(spec.projections, spec.width, loader))

    @property
    def readers(self) -> tuple[Matrix, ...]:
        return (self.gate_up,)

    def rounded(self, rounding: Rounding, kernels: Kernels[Any, Any]) -> Self:
        return replace(self, gate_up=rounding(self.gate_up), down=rounding(self.down))

    def run(self, context: Context, x: Tensor, out: Tensor, add: bool) -> None:
        gate_up, gated = context.buffer("gate_up", self.gate_up.outputs), context.input_buffer("gated", self.down)
        gate, up = gate_up.chunk(2, dim=1)
        context.kernels.linear(x, self.gate_up, gate_up)
        context.kernels.glu(gate, up, gated, Activation(*self.spec.activation))
        context.kernels.linear(gated, self.down, out, add)
