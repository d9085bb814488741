"""Qwen2, with biases on queries, keys and values; and Qwen3, with norms on their heads, and experts."""

from typing import Any

from engine.checkpoint.families import parts
from engine.checkpoint.layers import Body, Projection
from engine.checkpoint.model_config import ModelConfig
from engine.checkpoint.rope import FULL, SLIDING
from engine.checkpoint.spec import ModelSpec


def read_2(config: ModelConfig) -> ModelSpec:
    return config.model(
        parts.layer(i, parts.attention(config, i, qkv_bias=True, window=window), parts.feed_forward(config, i))
        for i, window in enumerate(_windows(config))
    )


def read_3(config: ModelConfig) -> ModelSpec:
    return config.model(
        parts.layer(i, parts.attention(config, i, window=window, **parts.head_norms(i)), parts.feed_forward(config, i))
        for i, window in enumerate(_windows(config))
    )


def read_3_moe(config: ModelConfig) -> ModelSpec:
    window = config.window(SLIDING)
    return config.model(
        parts.layer(i, parts.attention(config, i, window=window, **parts.head_norms(i)), sparse_or_dense(config, i))
        for i in config.layers
    )


def sparse_or_dense(config: ModelConfig, index: int, **traits: Any) -> Body:
    if not isinstance(dense := config.get("mlp_only_layers", []), list):
        raise config.invalid("mlp_only_layers", "a list")
    if index in dense or (index + 1) % config.size("decoder_sparse_step", 1):
        return parts.feed_forward(config, index)
    width, router = config.size("moe_intermediate_size"), Projection(parts.name(index, "mlp.gate"))
    layouts = parts.expert_layouts(parts.name(index, "mlp.experts"), width)
    return parts.experts(config, width, router, *layouts, renormalize=config.flag("norm_topk_prob", True), **traits)


def _windows(config: ModelConfig) -> list[int]:
    first = config.size("max_window_layers", least=0)
    usual = (SLIDING if index >= first else FULL for index in config.layers)
    return [config.window(kind) for kind in config.by_layer("layer_types", (FULL, SLIDING), usual)]
