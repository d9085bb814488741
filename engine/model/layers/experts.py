"""A mixture of experts. Every rank routes alike, and holds a part of each expert's width."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from engine.checkpoint import layers
from engine.checkpoint.projections import Cut, Expert
from engine.model.layers.context import Context
from engine.model.layers.feed_forward import FeedForward, load_gated
from engine.model.loader import Loader, Rounding
from forerun_kernels.protocol import Activation, Kernels, Matrix, Routing

_SIGMOID = Activation("sigmoid")


@dataclass(frozen=True)
class Experts:
    spec: layers.Experts
    router: Matrix  # never rounded, since it is small and one wrong choice costs much
    router_norm: Tensor | None
    scales: Tensor | None
    gate_ups: tuple[Matrix, ...]
    downs: tuple[Matrix, ...]
    grouped: object
    shared: FeedForward | None
    shared_gate: Matrix | None
    sharded = True

    @classmethod
    def load(cls, spec: layers.Experts, loader: Loader) -> Self:
        layout = next((each for each in spec.layouts if loader.projections.holds(each.gate)), spec.layouts[0])
        pairs = [load_gated(layout, spec.width, loader, Expert(number, spec.count)) for number in range(spec.count)]
        gate_ups, downs = zip(*pairs, strict=True)
        return cls(
            spec,
            loader.matrix([(spec.router, Cut.of(spec.count))], loader.hidden, exact=True),
            loader.optional_norm(spec.router_norm, loader.hidden.size),
            loader.keep(loader.read(spec.scales, spec.count)) if spec.scales else None,
            gate_ups,
            downs,
            loader.kernels.group_experts(gate_ups, downs),
            FeedForward.load(spec.shared, loader) if spec.shared else None,
            loader.matrix([(spec.shared_gate, Cut.of(1))], loader.hidden, exact=True) if spec.shared_gate else None,
        )

    @property
    def readers(self) -> tuple[Matrix, ...]:
        shared = self.shared.readers if self.shared else ()
        return self.router, self.gate_ups[0], *shared, *filter(None, [self.shared_gate])

    def rounded(self, rounding: Rounding, kernels: Kernels[Any, Any]) -> Self:
        gate_ups, downs = tuple(map(rounding, self.gate_ups)), tuple(map(rounding, self.downs))
        grouped, shared = kernels.group_experts(gate_ups, downs), self.shared and self.shared.rounded(rounding, kernels)
        return replace(self, gate_ups=gate_ups, downs=downs, grouped=grouped, shared=shared)

    def run(self, context: Context, x: Tensor, out: Tensor, add: bool) -> None:
        kernels, spec, hidden = context.kernels, self.spec, x.shape[1]
        logits, spare = context.buffer("router", spec.count), context.buffer("shared", hidden)
        mixed = context.buffer("mixed", hidden) if add else out
        if self.router_norm is not None:
            context.norm(context.stream, self.router_norm, spare)
        kernels.linear(x if self.router_norm is None else spare, self.router, logits)
        routing = Routing(spec.top_k, spec.renormalize, self.scales)
        kernels.mix_experts(x, logits, routing, self.grouped, Activation(*spec.activation), mixed)
        if self.shared and self.shared_gate:
            gate = context.buffer("shared gate", 1)
            self.shared.run(context, x, spare, add=False)
            kernels.linear(x, self.shared_gate, gate)
            kernels.glu(gate, spare, spare, _SIGMOID)
            kernels.scale(spare, 1.0, mixed, add=True)
        if add:
            kernels.scale(mixed, 1.0, out, add=True)
