"""Gated DeltaNet: a short convolution, and a recurrent state for each head. Ranks share out its heads.

A state cannot be rolled back, so a pass saves it only after rows that are known. The inputs of a draft's rows are
kept, and `replay` advances the state over those that were accepted.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from engine.checkpoint import layers
from engine.checkpoint.projections import Cut
from engine.model.inputs import KEPT_ROWS
from engine.model.layers.context import Context
from engine.model.loader import Loader, Rounding
from engine.model.shard import Shard
from forerun_kernels.protocol import DeltaInputs, Kernels, Matrix, Runs


class RecurrentCache(NamedTuple):
    recent: Tensor  # [slots, taps - 1, the width of queries, keys and values]
    memory: Tensor  # [slots, heads, key_dim, value_dim]
    kept: Tensor  # [KEPT_ROWS, that width and two more for each head]

    @classmethod
    def allocate(cls, spec: layers.GatedDeltaNet, shard: Shard, slots: int, device: torch.device) -> Self:
        recent, memory = _state_shapes(spec, shard)
        shapes = (slots, *recent), (slots, *memory), (KEPT_ROWS, recent[1] + 2 * memory[0])
        return cls(*(torch.empty(shape, dtype=torch.float32, device=device) for shape in shapes))


def state_bytes(spec: layers.GatedDeltaNet, shard: Shard) -> int:
    return torch.float32.itemsize * sum(map(math.prod, _state_shapes(spec, shard)))


@dataclass(frozen=True)
class GatedDeltaNet:
    spec: layers.GatedDeltaNet
    projection: Matrix  # gates, queries, keys, values
    controls: Matrix  # strengths, decays. Quantized checkpoints leave this small one as it was.
    convolution: Tensor
    rates: Tensor
    decay_bias: Tensor
    norm: Tensor
    output: Matrix
    sharded = True

    @classmethod
    def load(cls, spec: layers.GatedDeltaNet, loader: Loader) -> Self:
        own = loader.shard.heads(spec)
        heads, values = Cut.of(spec.heads, own), Cut.of(spec.heads, own, spec.value_dim)
        keys = Cut.of(spec.kv_heads, loader.shard.kv_heads(spec), spec.key_dim)
        cuts = keys, keys, values
        taps = loader.read(spec.convolution, 2 * keys.size + values.size, 1, spec.taps)[:, 0]
        taps_by_part = zip(taps.split([cut.size for cut in cuts]), cuts, strict=True)
        projections = (spec.gate, values), *zip((spec.query, spec.key, spec.value), cuts, strict=True)
        return cls(
            spec,
            loader.matrix(projections, loader.hidden),
            loader.matrix([(spec.strength, heads), (spec.decay, heads)], loader.hidden, exact=True),
            loader.keep(torch.cat([part[cut.start : cut.stop] for part, cut in taps_by_part]).T),
            loader.keep(loader.read(spec.log_rates, spec.heads)[own.start : own.stop].exp()),
            loader.keep(loader.read(spec.decay_bias, spec.heads)[own.start : own.stop]),
            loader.norm(spec.norm, spec.value_dim),
            loader.matrix([(spec.output, loader.hidden)], values),
        )

    @property
    def readers(self) -> tuple[Matrix, ...]:
        return self.projection, self.controls

    def rounded(self, rounding: Rounding, kernels: Kernels[Any, Any]) -> Self:
        return replace(self, projection=rounding(self.projection), output=rounding(self.output))

    def run(self, context: Context, x: Tensor, out: Tensor, add: bool) -> None:
        kernels, batch, width, edge = context.kernels, context.batch, self.output.inputs, self.projection.outputs
        projected, read = context.buffer("delta", edge + self.controls.outputs), context.buffer("attended", width)
        kernels.linear(x, self.projection, projected[:, :edge])
        kernels.linear(x, self.controls, projected[:, edge:])
        kernels.put_rows(projected[:, width:], batch.kept, context.cache.kept)
        self._advance(context, projected[:, width:], batch.runs, read)
        context.norm_heads(read, self.norm)
        kernels.glu(projected[:, :width], read, gated := context.input_buffer("attended", self.output))
        kernels.linear(gated, self.output, out, add)

    def replay(self, context: Context) -> None:
        """The context's runs are of kept rows."""
        self._advance(context, context.cache.kept[: len(context.stream)], context.batch.runs, None)

    def _advance(self, context: Context, inputs: Tensor, runs: Runs, out: Tensor | None) -> None:
        cache, width, values = context.cache, self.convolution.shape[1], self.output.inputs
        mixed, (strengths, decays) = context.buffer("convolved", width), inputs[:, width:].chunk(2, dim=1)
        context.kernels.convolve(inputs[:, :width], self.convolution, cache.recent, runs, mixed)
        queries, keys = mixed[:, :-values].chunk(2, dim=1)
        rows = DeltaInputs(queries, keys, mixed[:, -values:], decays, strengths, self.rates, self.decay_bias)
        context.kernels.delta_rule(rows, cache.memory, runs, out)


def _state_shapes(spec: layers.GatedDeltaNet, shard: Shard) -> tuple[tuple[int, ...], tuple[int, ...]]:
    heads, key_heads = len(shard.heads(spec)), len(shard.kv_heads(spec))
    width = 2 * key_heads * spec.key_dim + heads * spec.value_dim
    return (spec.taps - 1, width), (heads, spec.key_dim, spec.value_dim)
