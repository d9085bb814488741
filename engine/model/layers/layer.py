"""A layer's sublayers, with their norms, and how their results reach the residual stream."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import Any, Self

from torch import Tensor

from engine.checkpoint import layers
from engine.model.layers.attention import Attention
from engine.model.layers.context import Body, Context, Stage
from engine.model.layers.delta_net import GatedDeltaNet
from engine.model.layers.experts import Experts
from engine.model.layers.feed_forward import FeedForward
from engine.model.layers.layer_embedding import LayerEmbedding
from engine.model.loader import Loader, Rounding
from forerun_kernels.protocol import Kernels

_KINDS: Mapping[type, Any] = MappingProxyType(
    {
        layers.Attention: Attention,
        layers.Experts: Experts,
        layers.FeedForward: FeedForward,
        layers.GatedDeltaNet: GatedDeltaNet,
        layers.LayerEmbedding: LayerEmbedding,
    }
)


@dataclass(frozen=True)
class Sublayer:
    norm: Tensor | None
    body: Body | tuple["Sublayer", ...]  # several are added up
    post_norm: Tensor | None
    scale: float

    @classmethod
    def load(cls, spec: layers.Sublayer, loader: Loader) -> Self:
        body: Body | tuple[Sublayer, ...]
        if isinstance(spec.body, layers.Parallel):
            body = tuple(cls.load(branch, loader) for branch in spec.body.branches)
        else:
            body = _KINDS[type(spec.body)].load(spec.body, loader)
        norm, post_norm = (loader.optional_norm(each, loader.hidden.size) for each in (spec.norm, spec.post_norm))
        return cls(norm, body, post_norm, spec.scale)

    def rounded(self, rounding: Rounding, kernels: Kernels[Any, Any]) -> Self:
        if isinstance(self.body, tuple):
            return replace(self, body=tuple(branch.rounded(rounding, kernels) for branch in self.body))
        return replace(self, body=self.body.rounded(rounding, kernels))

    def stages(self, context: Context, total: Tensor) -> Iterator[Stage]:
        """Add its result to `total`."""
        if self.post_norm is None and self.scale == 1:
            yield from self._body_stages(context, total, add=True)
            return
        kernels, hidden = context.kernels, total.shape[1]
        result = context.buffer("branches" if isinstance(self.body, tuple) else "result", hidden)
        yield from self._body_stages(context, result, add=False)
        if self.post_norm is not None:
            unnormed, result = result, context.buffer("normed", hidden)
            yield Stage(partial(context.norm, unnormed, self.post_norm, result))
        yield Stage(partial(kernels.scale, result, self.scale, total, add=True))

    def _body_stages(self, context: Context, out: Tensor, add: bool) -> Iterator[Stage]:
        body, x, group, hidden = self.body, context.stream, context.workspace.group, out.shape[1]
        if self.norm is not None:
            x = (
                context.buffer("normed", hidden)
                if isinstance(body, tuple)
                else context.input_buffer("normed", *body.readers)
            )
            yield Stage(partial(context.norm, context.stream, self.norm, x))
        if not isinstance(body, tuple) and not (group and body.sharded):
            yield Stage(partial(body.run, context, x, out, add))
            return
        if not add:
            yield Stage(partial(context.kernels.scale, context.workspace.zeros(hidden)[: len(out)], 1.0, out))
        if isinstance(body, tuple):
            for branch in body:
                yield from branch.stages(context, out)
        elif group:
            share = context.buffer("share", hidden)
            yield Stage(partial(body.run, context, x, share, False))
            yield Stage(partial(group.add_up, share, out), group.capturable)


@dataclass(frozen=True)
class Layer:
    mixer: Sublayer
    feed_forward: Sublayer
    embedding: Sublayer | None
    multiplier: float

    @classmethod
    def load(cls, spec: layers.Layer, loader: Loader) -> Self:
        return cls(
            Sublayer.load(spec.mixer, loader),
            Sublayer.load(spec.feed_forward, loader),
            Sublayer.load(spec.embedding, loader) if spec.embedding else None,
            loader.read(spec.multiplier, 1).item() if spec.multiplier else 1.0,
        )

    def rounded(self, rounding: Rounding, kernels: Kernels[Any, Any]) -> Self:
        return replace(
            self,
            mixer=self.mixer.rounded(rounding, kernels),
            feed_forward=self.feed_forward.rounded(rounding, kernels),
            embedding=self.embedding and self.embedding.rounded(rounding, kernels),
        )

    def row_stages(self, context: Context) -> Iterator[Stage]:
        """What follows the mixer, in which no row looks at another."""
        for sublayer in filter(None, (self.feed_forward, self.embedding)):
            yield from sublayer.stages(context, context.stream)
        if self.multiplier != 1:
            yield Stage(partial(context.kernels.scale, context.stream, self.multiplier, context.stream))
