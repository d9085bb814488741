"""The parts that most families share, under the names that Llama gave their tensors."""

from dataclasses import is_dataclass, replace
from typing import Any

from engine.checkpoint.layers import Attention, Body, Experts, FeedForward, Gated, Layer, Norm, Projection, Sublayer
from engine.checkpoint.model_config import ModelConfig


def name(index: int, part: str) -> str:
    return f"model.layers.{index}.{part}"


def norm(index: int, part: str, offset: float = 0.0) -> Norm:
    return Norm(name(index, f"{part}.weight"), offset)


def layer(index: int, mixer: Body, feed_forward: Body, norm_offset: float = 0.0, scale: float = 1.0) -> Layer:
    return Layer(
        Sublayer(norm(index, "input_layernorm", norm_offset), mixer, scale=scale),
        Sublayer(norm(index, "post_attention_layernorm", norm_offset), feed_forward, scale=scale),
    )


def renamed(part: Any, old: str, new: str) -> Any:
    """A layer, or any part of one, whose tensors' names begin with `new` in place of `old`."""
    if isinstance(part, str):
        return new + part.removeprefix(old) if part.startswith(old) else part
    if isinstance(part, Gated):
        return Gated(*renamed(tuple(part), old, new))
    if type(part) is tuple:
        return tuple(renamed(each, old, new) for each in part)
    if is_dataclass(part) and not isinstance(part, type):
        return replace(part, **{field: renamed(value, old, new) for field, value in vars(part).items()})
    return part


def attention(config: ModelConfig, index: int, qkv_bias: bool = False, **traits: Any) -> Attention:
    """`traits` are the fields in which the family is unlike Llama."""
    bias = config.flag("attention_bias")
    usual: dict[str, Any] = dict(zip(("heads", "kv_heads", "head_dim"), config.heads(), strict=True))
    for field in "query", "key", "value":
        usual[field] = Projection(name(index, f"self_attn.{field[0]}_proj"), bias or qkv_bias)
    usual["output"] = Projection(name(index, "self_attn.o_proj"), bias)
    if "rope" not in traits:
        config.require("partial_rotary_factor", 1)
        usual["rope"] = config.rope()
    return Attention(**usual | traits)


def head_norms(index: int, offset: float = 0.0) -> dict[str, Any]:
    return {"query_norm": norm(index, "self_attn.q_norm", offset), "key_norm": norm(index, "self_attn.k_norm", offset)}


def gated(module: str, bias: bool = False, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> Gated:
    return Gated(*(Projection(f"{module}.{each}", bias) for each in names))


def feed_forward(config: ModelConfig, index: int) -> FeedForward:
    projections = gated(name(index, "mlp"), config.flag("mlp_bias"))
    return FeedForward(config.size("intermediate_size"), projections, config.activation())


def stacked(gate_up: str, down: str, width: int) -> Gated:
    """Two tensors for all experts, with each one's gates before its ups."""
    gate, up = (Projection(gate_up, False, 2 * width, start, stacked="rows") for start in (0, width))
    return Gated(gate, up, Projection(down, stacked="rows"))


def expert_layouts(module: str, width: int) -> tuple[Gated, Gated]:
    """A module for each expert, as quantized checkpoints have it, and the tensors that transformers holds."""
    return gated(f"{module}.{{}}"), stacked(f"{module}.gate_up_proj", f"{module}.down_proj", width)


def experts(config: ModelConfig, width: int, router: Projection, *layouts: Gated, **traits: Any) -> Experts:
    count = config.size("num_local_experts" if config.get("num_experts") is None else "num_experts")
    top_k = config.size("num_experts_per_tok" if config.get("top_k_experts") is None else "top_k_experts", most=count)
    traits.setdefault("activation", config.activation())
    return Experts(count, top_k, width, router, layouts, **traits)
