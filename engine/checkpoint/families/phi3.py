"""Phi-3 and Phi-4: fused projections, and in Phi-4-mini a rotation of part of each head."""

from engine.checkpoint.families import parts
from engine.checkpoint.layers import FeedForward, Gated, Layer, Projection
from engine.checkpoint.model_config import ModelConfig
from engine.checkpoint.rope import FULL, SLIDING
from engine.checkpoint.spec import ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    kinds = config.by_layer("layer_types", (FULL, SLIDING), [SLIDING for _ in config.layers])
    return config.model(_layer(config, index, config.window(kind)) for index, kind in enumerate(kinds))


def _layer(config: ModelConfig, index: int, window: int) -> Layer:
    (heads, kv_heads, head_dim), width = config.heads(), config.size("intermediate_size")
    query, key, value = (
        Projection(parts.name(index, "self_attn.qkv_proj"), False, (heads + 2 * kv_heads) * head_dim, before * head_dim)
        for before in (0, heads, heads + kv_heads)
    )
    gate, up = (Projection(parts.name(index, "mlp.gate_up_proj"), False, 2 * width, start) for start in (0, width))
    return parts.layer(
        index,
        parts.attention(config, index, query=query, key=key, value=value, rope=config.rope(), window=window),
        FeedForward(width, Gated(gate, up, Projection(parts.name(index, "mlp.down_proj"))), config.activation()),
    )
