"""Qwen3-Next and Qwen3.5: Gated DeltaNet between layers of gated attention. Most norms are stored less one."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

from engine.checkpoint.families import parts, qwen
from engine.checkpoint.layers import Body, FeedForward, GatedDeltaNet, MtpHead, Norm, Projection
from engine.checkpoint.model_config import ModelConfig
from engine.checkpoint.rope import FULL
from engine.checkpoint.spec import ModelSpec

_RECURRENT = "linear_attention"
_WIDEST_STATE = 256
_MOST_TAPS = 8


def read(config: ModelConfig) -> ModelSpec:
    return _read(config, _delta_net, parts.feed_forward, config.get("mtp_num_hidden_layers"))


def read_moe(config: ModelConfig) -> ModelSpec:
    return _read(config, _delta_net, _experts, config.get("mtp_num_hidden_layers"))


def read_next(config: ModelConfig) -> ModelSpec:
    return _read(config, _interleaved_delta_net, _experts, config.get("num_nextn_predict_layers", 1))


def _read(
    config: ModelConfig,
    recurrent: Callable[[ModelConfig, int], Body],
    feed_forward: Callable[[ModelConfig, int], Body],
    mtp_layers: object,
) -> ModelSpec:
    config.require("hidden_act", "silu", "swish")
    config.require("attn_output_gate", True)
    config.require("output_gate_type", "silu", "swish")
    mixers = {FULL: _attention, _RECURRENT: recurrent}
    kinds = config.layer_types(config.size("full_attention_interval", 4), _RECURRENT)
    if FULL not in kinds:
        raise config.invalid("layer_types", f"a list with at least one {FULL}")
    layers = (
        parts.layer(index, mixers[kind](config, index), feed_forward(config, index), norm_offset=1)
        for index, kind in enumerate(kinds)
    )
    return config.model(layers, norm_offset=1, mtp=_mtp(config, feed_forward(config, 0), bool(mtp_layers)))


def _mtp(config: ModelConfig, feed_forward: Body, declared: bool) -> MtpHead:
    """Its layer is as the model's first would be with full attention. Like vLLM, we use no further ones."""
    layer = parts.layer(0, _attention(config, 0), feed_forward, norm_offset=1)
    return MtpHead(
        prefix="mtp.",
        declared=declared,
        token_norm=Norm("mtp.pre_fc_norm_embedding.weight", 1),
        state_norm=Norm("mtp.pre_fc_norm_hidden.weight", 1),
        join=Projection("mtp.fc"),
        layer=parts.renamed(layer, "model.", "mtp."),
        norm=Norm("mtp.norm.weight", 1),
    )


def _attention(config: ModelConfig, index: int) -> Body:
    attention = parts.attention(config, index, rope=config.rope(), **parts.head_norms(index, 1))
    size = attention.head_dim  # each head's queries are followed by its gates
    query = replace(attention.query, stored_outputs=2 * attention.heads * size, run=size, stride=2 * size)
    return replace(attention, query=query, gate=replace(query, start=size))


def _experts(config: ModelConfig, index: int) -> Body:
    module = parts.name(index, "mlp.shared_expert")
    shared = FeedForward(config.size("shared_expert_intermediate_size"), parts.gated(module))
    return qwen.sparse_or_dense(config, index, shared=shared, shared_gate=Projection(f"{module}_gate"))


def _delta_net(config: ModelConfig, index: int) -> GatedDeltaNet:
    heads, key_heads = config.size("linear_num_value_heads"), config.size("linear_num_key_heads")
    if heads % key_heads:
        raise config.invalid("linear_num_value_heads", "a multiple of linear_num_key_heads")
    key_dim, value_dim = (config.size(f"linear_{name}_head_dim", most=_WIDEST_STATE) for name in ("key", "value"))
    module, keys = parts.name(index, "linear_attn"), key_heads * key_dim
    query, key, value = (
        Projection(f"{module}.in_proj_qkv", False, 2 * keys + heads * value_dim, part * keys) for part in range(3)
    )
    return GatedDeltaNet(
        heads=heads,
        kv_heads=key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        taps=config.size("linear_conv_kernel_dim", least=2, most=_MOST_TAPS),
        query=query,
        key=key,
        value=value,
        gate=Projection(f"{module}.in_proj_z"),
        strength=Projection(f"{module}.in_proj_b"),
        decay=Projection(f"{module}.in_proj_a"),
        output=Projection(f"{module}.out_proj"),
        norm=Norm(f"{module}.norm.weight"),
        convolution=f"{module}.conv1d.weight",
        log_rates=f"{module}.A_log",
        decay_bias=f"{module}.dt_bias",
    )


def _interleaved_delta_net(config: ModelConfig, index: int) -> GatedDeltaNet:
    """Qwen3-Next stores all that belongs to one key head together."""
    net = _delta_net(config, index)
    group = net.heads // net.kv_heads

    def share(name: str, **runs: int) -> dict[str, Any]:
        module, stride = parts.name(index, f"linear_attn.{name}"), sum(runs.values())
        return {
            field: Projection(module, False, stride * net.kv_heads, end - run, run, stride)
            for (field, run), end in zip(runs.items(), accumulate(runs.values()), strict=True)
        }

    values = group * net.value_dim
    return replace(
        net,
        **share("in_proj_qkvz", query=net.key_dim, key=net.key_dim, value=values, gate=values),
        **share("in_proj_ba", strength=group, decay=group),
    )
