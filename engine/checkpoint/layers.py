"""The kinds of layer that models are made of, and where a checkpoint stores their tensors. All is plain data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Activation = tuple[Any, ...]
"""The fields of `forerun_kernels.protocol.Activation`."""

SILU: Activation = ("silu",)


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # radians a position, for each pair. They may cover only a head's first columns.
    max_positions: int
    scale: float = 1.0  # multiplies what is rotated


@dataclass(frozen=True)
class Norm:
    """An RMSNorm, whose weight is the stored one plus `offset`, times `factor`."""

    tensor: str | None  # None stands for ones
    offset: float = 0.0
    factor: float = 1.0


@dataclass(frozen=True)
class Projection:
    """A matrix, as all the outputs of a stored one or as some of them.

    Its outputs begin at the stored output `start`. With a `run`, that many lie together in every `stride`.
    """

    name: str  # of a module with a `weight`; an expert's has {} for its number, unless it is `stacked`
    bias: bool = False
    stored_outputs: int = 0  # 0 if there are no others
    start: int = 0
    run: int = 0
    stride: int = 0
    # `name` is one tensor of all experts, which gives each one's outputs as its rows or as its columns.
    stacked: Literal["rows", "columns"] | None = None


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    query: Projection
    key: Projection
    value: Projection
    output: Projection
    rope: Rope | None
    window: int = 0  # the positions that a row sees, where 0 is all
    scale: float | None = None  # of the scores, if it is not head_dim ** -0.5
    query_norm: Norm | None = None  # these three are for each head
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    gate: Projection | None = None  # its sigmoid multiplies what was attended to
    sinks: str | None = None
    kv_layer: int | None = None  # an earlier layer whose keys and values it reads, in place of its own


@dataclass(frozen=True)
class GatedDeltaNet:
    heads: int  # of values
    kv_heads: int  # of queries and keys
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    query: Projection
    key: Projection
    value: Projection
    gate: Projection
    strength: Projection
    decay: Projection
    output: Projection
    norm: Norm
    convolution: str
    log_rates: str
    decay_bias: str


class Gated(NamedTuple):
    gate: Projection
    up: Projection
    down: Projection


@dataclass(frozen=True)
class FeedForward:
    width: int
    projections: Gated
    activation: Activation = SILU


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    width: int
    router: Projection
    layouts: tuple[Gated, ...]  # those that checkpoints have, the usual one first
    activation: Activation = SILU
    renormalize: bool = True  # a row's weights add up to one
    router_norm: Norm | None = None  # the router's own, of the residual stream
    scales: str | None = None  # one for each expert
    shared: FeedForward | None = None  # for every row, times the sigmoid of `shared_gate`
    shared_gate: Projection | None = None


@dataclass(frozen=True)
class LayerEmbedding:
    """An embedding of the token that is this layer's own, gated by the residual stream.

    It is the scaled sum of a row of `table` and of a projection of the model's own embedding.
    """

    width: int
    table: Projection
    projection: Projection
    projection_norm: Norm
    gate: Projection
    output: Projection
    activation: Activation


@dataclass(frozen=True)
class Parallel:
    """The sum of sublayers that all read the same residual stream."""

    branches: tuple["Sublayer", ...]


Body = Attention | GatedDeltaNet | FeedForward | Experts | LayerEmbedding | Parallel


@dataclass(frozen=True)
class Sublayer:
    """Adds `scale * post_norm(body(norm(x)))` to the residual stream x."""

    norm: Norm | None
    body: Body
    post_norm: Norm | None = None
    scale: float = 1.0

    @property
    def bodies(self) -> Iterator[Body]:
        yield self.body
        for branch in self.body.branches if isinstance(self.body, Parallel) else ():
            yield from branch.bodies


@dataclass(frozen=True)
class Layer:
    mixer: Sublayer  # of `Attention` or `GatedDeltaNet`, the only kinds that look at other rows
    feed_forward: Sublayer
    embedding: Sublayer | None = None
    multiplier: str | None = None  # a tensor of one number, by which the stream is multiplied at the end


@dataclass(frozen=True)
class MtpHead:
    """A layer for multi-token prediction, between the model's own embedding and output head.

    Its input is `join` of the next token's normed embedding and the normed state, side by side in that order.
    """

    prefix: str  # of all its tensors' names
    declared: bool  # by config.json, which fine-tunes keep although they drop the tensors
    token_norm: Norm
    state_norm: Norm
    join: Projection
    layer: Layer
    norm: Norm
