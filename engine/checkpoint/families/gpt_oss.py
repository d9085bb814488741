"""gpt-oss: sinks, and experts with biases and a clamped gate."""

from engine.checkpoint.families import parts
from engine.checkpoint.layers import Gated, Layer, Projection
from engine.checkpoint.model_config import ModelConfig
from engine.checkpoint.spec import ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    return config.model(_layer(config, index, kind) for index, kind in enumerate(config.layer_types(period=2)))


def _layer(config: ModelConfig, index: int, kind: str) -> Layer:
    width, module = config.size("intermediate_size"), parts.name(index, "mlp.experts")
    gate, up = (Projection(f"{module}.gate_up_proj", True, 2 * width, start, 1, 2, "columns") for start in (0, 1))
    layout = Gated(gate, up, Projection(f"{module}.down_proj", bias=True, stacked="columns"))
    activation = "clamped", config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0)
    return parts.layer(
        index,
        parts.attention(config, index, window=config.window(kind), sinks=parts.name(index, "self_attn.sinks")),
        parts.experts(config, width, Projection(parts.name(index, "mlp.router"), True), layout, activation=activation),
    )
