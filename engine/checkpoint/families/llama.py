"""Llama, and the many models that took its architecture."""

from engine.checkpoint.families import parts
from engine.checkpoint.model_config import ModelConfig
from engine.checkpoint.spec import ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    return config.model(
        parts.layer(index, parts.attention(config, index), parts.feed_forward(config, index)) for index in config.layers
    )
