"""Gemma 4. Its global layers have wider heads, and it may share KV, embed tokens for each layer, or add experts."""

from dataclasses import replace

from engine.checkpoint.families import gemma3, parts
from engine.checkpoint.layers import Attention, FeedForward, Layer, LayerEmbedding, Norm, Parallel, Projection, Sublayer
from engine.checkpoint.model_config import ModelConfig
from engine.checkpoint.rope import FULL
from engine.checkpoint.spec import ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    config.require("use_bidirectional_attention", "vision")  # which text never meets
    kinds = [*config.layer_types(period=6)[:-1], FULL]
    storing = kinds[: len(kinds) - config.size("num_kv_shared_layers", 0, least=0, most=len(kinds) - 1)]
    if set(storing) != set(kinds):
        raise config.invalid("num_kv_shared_layers", "low enough to leave a layer of each type with its own KV")
    last = {kind: index for index, kind in enumerate(storing)}
    layers = (_layer(config, i, kind, None if i < len(storing) else last[kind]) for i, kind in enumerate(kinds))
    return gemma3.model(config, layers)


def read_assistant(config: ModelConfig, target: ModelSpec) -> ModelSpec:
    """Its layers store no KV: each `kv_layer` is the target's last layer of that type with KV of its own."""
    storing = {
        bool(mixer.window): index
        for index, mixer in enumerate(target.mixers)
        if isinstance(mixer, Attention) and mixer.kv_layer is None
    }
    kinds = [*config.layer_types(period=6)[:-1], FULL]
    if not all(bool(config.window(kind)) in storing for kind in kinds):
        raise config.invalid("layer_types", f"among those of {target.source}")
    return gemma3.model(config, (_layer(config, i, k, storing[bool(config.window(k))]) for i, k in enumerate(kinds)))


def _layer(config: ModelConfig, index: int, kind: str, kv_layer: int | None) -> Layer:
    before, after = (parts.norm(index, f"{name}_layernorm") for name in ("input", "post_attention"))
    return Layer(
        Sublayer(before, _attention(config, index, kind, kv_layer), after),
        _feed_forward(config, index, wide=kv_layer is not None and config.flag("use_double_wide_mlp")),
        _embedding(config, index),
        parts.name(index, "layer_scalar"),
    )


def _attention(config: ModelConfig, index: int, kind: str, kv_layer: int | None) -> Attention:
    keys_are_values = kind == FULL and config.flag("attention_k_eq_v")
    heads, kv_heads, head_dim = _heads(config, index, kind, keys_are_values)
    attention = parts.attention(
        config,
        index,
        rope=config.rope(kind, head_dim),
        window=config.window(kind),
        scale=1.0,
        value_norm=Norm(None),
        kv_layer=kv_layer,
        **parts.head_norms(index),
    )
    value = attention.key if keys_are_values else attention.value
    return replace(attention, heads=heads, kv_heads=kv_heads, head_dim=head_dim, value=value)


def _heads(config: ModelConfig, index: int, kind: str, keys_are_values: bool) -> tuple[int, int, int]:
    """transformers saves by layer what the published files give for all global layers."""
    if (by_layer := config.get("per_layer_config")) is not None:
        if not isinstance(by_layer, dict) or not all(k.isdecimal() and type(v) is dict for k, v in by_layer.items()):
            raise config.invalid("per_layer_config", "an object of objects, by the layer's number")
        own: dict[str, object] = next((values for key, values in by_layer.items() if int(key) == index), {})
        if own.keys() - {"head_dim", "num_key_value_heads"}:
            raise config.invalid("per_layer_config", "only of head_dim and num_key_value_heads")
        return replace(config, values={**config.values, **own}).heads()
    if kind != FULL:
        return config.heads()
    kv_heads = config.size("num_global_key_value_heads", 0, least=0) if keys_are_values else None
    return config.heads(kv_heads, config.size("global_head_dim", 512))


def _feed_forward(config: ModelConfig, index: int, wide: bool) -> Sublayer:
    def norm(name: str) -> Norm:
        return parts.norm(index, name.format("feedforward_layernorm"))

    activation = config.activation("hidden_activation")
    dense = FeedForward(
        config.size("intermediate_size") * (1 + wide), parts.gated(parts.name(index, "mlp")), activation
    )
    if not config.flag("enable_moe_block"):
        return Sublayer(norm("pre_{}"), dense, norm("post_{}"))
    width, router = config.size("moe_intermediate_size"), parts.name(index, "router")
    experts = parts.experts(
        config,
        width,
        Projection(f"{router}.proj"),
        *reversed(parts.expert_layouts(parts.name(index, "experts"), width)),
        activation=activation,
        router_norm=Norm(f"{router}.scale", factor=config.size("hidden_size") ** -0.5),
        scales=f"{router}.per_expert_scale",
    )
    branches = (
        Sublayer(norm("pre_{}"), dense, norm("post_{}_1")),
        Sublayer(norm("pre_{}_2"), experts, norm("post_{}_2")),
    )
    return Sublayer(None, Parallel(branches), norm("post_{}"))


def _embedding(config: ModelConfig, index: int) -> Sublayer | None:
    if not (width := config.size("hidden_size_per_layer_input", 0, least=0)):
        return None
    config.require("vocab_size_per_layer_input", config.size("vocab_size"))
    table, projection = (
        Projection(f"model.{name}", False, len(config.layers) * width, index * width)
        for name in ("embed_tokens_per_layer", "per_layer_model_projection")
    )
    gate, output = (Projection(parts.name(index, f"per_layer_{name}")) for name in ("input_gate", "projection"))
    norm, activation = Norm("model.per_layer_projection_norm.weight"), config.activation("hidden_activation")
    body = LayerEmbedding(width, table, projection, norm, gate, output, activation)
    return Sublayer(None, body, parts.norm(index, "post_per_layer_input_norm"))
