"""Mistral and Mixtral: Llama with a sliding window, and with experts."""

from collections.abc import Callable

from engine.checkpoint.families import parts
from engine.checkpoint.layers import Body, Projection
from engine.checkpoint.model_config import ModelConfig
from engine.checkpoint.rope import FULL, SLIDING
from engine.checkpoint.spec import ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    return _read(config, parts.feed_forward)


def read_moe(config: ModelConfig) -> ModelSpec:
    return _read(config, _experts)


def _read(config: ModelConfig, feed_forward: Callable[[ModelConfig, int], Body]) -> ModelSpec:
    kinds = config.by_layer("layer_types", (FULL, SLIDING), [SLIDING for _ in config.layers])
    return config.model(
        parts.layer(index, parts.attention(config, index, window=config.window(kind)), feed_forward(config, index))
        for index, kind in enumerate(kinds)
    )


def _experts(config: ModelConfig, index: int) -> Body:
    module, width = parts.name(index, "block_sparse_moe"), config.size("intermediate_size")
    layout = parts.gated(f"{module}.experts.{{}}", names=("w1", "w3", "w2"))
    return parts.experts(config, width, Projection(f"{module}.gate"), layout)
