"""Granite and Granite MoE: Llama with four multipliers, and with experts."""

from collections.abc import Callable

from engine.checkpoint.families import parts
from engine.checkpoint.layers import Body, Projection
from engine.checkpoint.model_config import ModelConfig
from engine.checkpoint.spec import ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    return _read(config, parts.feed_forward)


def read_moe(config: ModelConfig) -> ModelSpec:
    return _read(config, _experts)


def _read(config: ModelConfig, feed_forward: Callable[[ModelConfig, int], Body]) -> ModelSpec:
    scores, residual = config.number("attention_multiplier"), config.number("residual_multiplier")
    layers = (
        parts.layer(index, parts.attention(config, index, scale=scores), feed_forward(config, index), scale=residual)
        for index in config.layers
    )
    embedding, logits = config.number("embedding_multiplier"), 1 / config.number("logits_scaling")
    return config.model(layers, embedding_scale=embedding, logit_scale=logits)


def _experts(config: ModelConfig, index: int) -> Body:
    module, width = parts.name(index, "block_sparse_moe"), config.size("intermediate_size")
    layout = parts.stacked(f"{module}.input_linear.weight", f"{module}.output_linear.weight", width)
    return parts.experts(config, width, Projection(f"{module}.router.layer"), layout)
