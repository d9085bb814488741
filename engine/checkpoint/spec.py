"""The facts of a model, as plain data that any process can hold."""

from dataclasses import dataclass
from typing import Literal

DType = Literal["bfloat16", "float16", "float32"]


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint stores its quantized projections."""

    method: Literal["gptq", "awq"]
    bits: int
    group_size: int  # inputs that share a scale; -1 is all of them
    act_order: bool
    zero_offset: int  # what to add to a stored zero point


@dataclass(frozen=True)
class ModelSpec:
    source: str  # a hub name or an absolute folder
    revision: str | None  # on the hub, the commit that was resolved at deployment
    dtype: DType
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int  # the embedding's rows, padding included
    max_positions: int  # with what the RoPE scaling adds
    rms_eps: float
    rope_frequencies: tuple[float, ...]  # radians a position, for each of head_dim / 2 pairs
    tied_embeddings: bool
    attention_bias: bool  # on queries, keys and values
    mlp_bias: bool
    output_bias: bool = False  # on attention's output
    head_norms: bool = False  # an RMSNorm on each head of queries and of keys
    fused: bool = False  # the checkpoint stores qkv_proj and gate_up_proj
    windows: tuple[int, ...] = ()  # by layer, the positions that a row sees, where 0 is all; empty if all are 0
    rope_scale: float = 1.0  # multiplies queries and keys as they are rotated
    quantization: Quantization | None = None  # if set, the weights are never rounded again
