"""Attention over the paged KV cache. Ranks share out its heads."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from engine.checkpoint import layers
from engine.checkpoint.projections import Cut
from engine.model.layers.context import Context
from engine.model.loader import Loader, Rounding
from engine.model.shard import Shard
from forerun_kernels.protocol import Activation, Kernels, Matrix

_SIGMOID = Activation("sigmoid")


def cached_heads(spec: layers.Attention, shard: Shard) -> int:
    return len(shard.kv_heads(spec)) if spec.kv_layer is None else 0


@dataclass(frozen=True)
class Attention:
    spec: layers.Attention
    qkv: Matrix  # and then the gates; a layer that reads another's KV has no keys and values
    output: Matrix
    query_norm: Tensor | None
    key_norm: Tensor | None
    value_norm: Tensor | None
    sinks: Tensor | None
    sharded = True

    @classmethod
    def load(cls, spec: layers.Attention, loader: Loader) -> Self:
        heads, size, stores = loader.shard.heads(spec), spec.head_dim, spec.kv_layer is None
        queries, keys = Cut.of(spec.heads, heads, size), Cut.of(spec.kv_heads, loader.shard.kv_heads(spec), size)
        outputs = [(spec.query, queries), *[(spec.key, keys), (spec.value, keys)] * stores]
        outputs += [(spec.gate, queries)] if spec.gate else []
        return cls(
            spec,
            loader.matrix(outputs, loader.hidden),
            loader.matrix([(spec.output, loader.hidden)], queries),
            loader.optional_norm(spec.query_norm, size),
            loader.optional_norm(spec.key_norm if stores else None, size),
            loader.optional_norm(spec.value_norm if stores else None, size),
            loader.keep(loader.read(spec.sinks, spec.heads)[heads.start : heads.stop]) if spec.sinks else None,
        )

    @property
    def readers(self) -> tuple[Matrix, ...]:
        return (self.qkv,)

    def rounded(self, rounding: Rounding, kernels: Kernels[Any, Any]) -> Self:
        return replace(self, qkv=rounding(self.qkv), output=rounding(self.output))

    def run(self, context: Context, x: Tensor, out: Tensor, add: bool) -> None:
        kernels, spec, rows, width = context.kernels, self.spec, context.batch.rows, self.output.inputs
        projected, attended = context.buffer("qkv", self.qkv.outputs), context.input_buffer("attended", self.output)
        gate_width = width if spec.gate else 0
        kv_width = (self.qkv.outputs - width - gate_width) // 2
        queries, keys, values, gates = projected.split([width, kv_width, kv_width, gate_width], dim=1)
        kernels.linear(x, self.qkv, projected)
        for heads, weight in (queries, self.query_norm), (keys, self.key_norm), (values, self.value_norm):
            context.norm_heads(heads, weight)
        cos_sin = context.workspace.cos_sin(spec.rope) if spec.rope else None
        if cos_sin is not None and kv_width:
            kernels.rotate_and_store(projected[:, : width + kv_width], values, cos_sin, context.cache, rows)
        elif cos_sin is not None:
            kernels.rotate(queries, rows.positions, cos_sin, spec.head_dim)
        elif kv_width:
            kernels.store(keys, values, context.cache, rows)
        ungated = context.buffer("attended", width) if spec.gate else attended
        kernels.attend(queries, context.cache, rows, ungated, spec.window, spec.scale, self.sinks)
        if spec.gate:
            kernels.glu(gates, ungated, attended, _SIGMOID)
        kernels.linear(attended, self.output, out, add)
