"""Gemma 3: local and global layers, and a norm after each sublayer too. Its norms are stored less one."""

from collections.abc import Iterable
from dataclasses import replace

from engine.checkpoint.families import parts
from engine.checkpoint.layers import Body, FeedForward, Layer, Sublayer
from engine.checkpoint.model_config import ModelConfig
from engine.checkpoint.rope import FULL
from engine.checkpoint.spec import ModelSpec

_IMAGE_TOKEN = 262_144  # every size's tokenizer ends with it, but the embeddings of 1B and 270M end before it


def read(config: ModelConfig) -> ModelSpec:
    config.require("use_bidirectional_attention", False)
    config.require("attn_logit_softcapping")
    config.require("partial_rotary_factor", 1)
    kinds = config.layer_types(config.size("sliding_window_pattern", 6))
    spec = model(config, (_layer(config, index, kind) for index, kind in enumerate(kinds)), norm_offset=1)
    if spec.vocab == _IMAGE_TOKEN and spec.tied_embeddings:
        return replace(spec, vocab=_IMAGE_TOKEN + 1, stored_vocab=_IMAGE_TOKEN)  # it reads as <pad>
    return spec


def model(config: ModelConfig, layers: Iterable[Layer], norm_offset: float = 0) -> ModelSpec:
    positions = config.size("max_position_embeddings")  # a linear scaling is counted in it already
    return config.model(
        layers,
        norm_offset,
        max_positions=positions if config.ropes[FULL]["rope_type"] == "linear" else config.rope().max_positions,
        embedding_scale=config.size("hidden_size") ** 0.5,
        logit_cap=config.number("final_logit_softcapping") if config.get("final_logit_softcapping") else 0.0,
    )


def _layer(config: ModelConfig, index: int, kind: str) -> Layer:
    def sublayer(before: str, body: Body, after: str) -> Sublayer:
        return Sublayer(parts.norm(index, f"{before}_layernorm", 1), body, parts.norm(index, f"{after}_layernorm", 1))

    scale, norms = config.number("query_pre_attn_scalar") ** -0.5, parts.head_norms(index, 1)
    attention = parts.attention(config, index, rope=config.rope(kind), window=config.window(kind), scale=scale, **norms)
    projections = parts.gated(parts.name(index, "mlp"))
    mlp = FeedForward(config.size("intermediate_size"), projections, config.activation("hidden_activation"))
    return Layer(sublayer("input", attention, "post_attention"), sublayer("pre_feedforward", mlp, "post_feedforward"))
