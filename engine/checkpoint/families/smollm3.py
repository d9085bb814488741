"""SmolLM3: Llama, with no rotation in some layers."""

from engine.checkpoint.families import parts
from engine.checkpoint.model_config import ModelConfig
from engine.checkpoint.rope import FULL, SLIDING
from engine.checkpoint.spec import ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    config.require("partial_rotary_factor", 1)
    period = config.size("no_rope_layer_interval")
    # Its name notwithstanding, this has a 1 for each layer that rotates.
    rotating = config.by_layer("no_rope_layers", (0, 1), ((index + 1) % period != 0 for index in config.layers))
    usual = (SLIDING if config.flag("use_sliding_window") and not rotates else FULL for rotates in rotating)
    windows = [config.window(kind) for kind in config.by_layer("layer_types", (FULL, SLIDING), usual)]
    return config.model(
        parts.layer(
            index,
            parts.attention(config, index, rope=config.rope() if rotating[index] else None, window=windows[index]),
            parts.feed_forward(config, index),
        )
        for index in config.layers
    )
