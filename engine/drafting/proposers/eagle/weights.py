"""An EAGLE-3 head's weights in a back end's layout."""

from typing import Any, NamedTuple

from torch import Tensor

from engine.drafting.proposers.eagle.spec import EagleSpec
from engine.drafting.proposers.head_tensors import HeadTensors, OutputHead
from engine.errors import StartupError
from engine.model.weights import Weights
from engine.plan import Plan
from forerun_kernels.protocol import Kernels, Matrix


class EagleWeights(NamedTuple):
    embedding: Matrix
    tap_norms: tuple[Tensor, ...]
    fuse: Matrix
    token_norm: Tensor
    state_norm: Tensor
    query: Matrix  # apart from the next two, which are all that filling the KV needs
    key: Matrix
    value: Matrix
    query_norm: Tensor | None
    key_norm: Tensor | None
    output: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix
    norm: Tensor
    head: OutputHead


def load_eagle_weights(spec: EagleSpec, plan: Plan, kernels: Kernels[Any, Any], target: Weights) -> EagleWeights:
    own, hidden, inner = HeadTensors(spec.layer, plan, kernels, target), spec.layer.hidden, spec.feed_forward.width
    for norm, key in ("input_norm", "norm_before_fc"), ("fc_norm.0", "fc_norm"):
        if norm in own and norm not in spec.tap_norms:  # it would load, and guess badly
            raise StartupError(f"{spec.layer.source} has the tensor {norm}.weight, so its config.json must set {key}.")
    name = "midlayer" if "midlayer.hidden_norm" in own else "layers.0"
    attention, mlp = f"{name}.self_attn", f"{name}.mlp"
    size = spec.attention.head_dim
    normed = spec.attention.query_norm is not None or f"{attention}.q_norm" in own
    queries, keys = spec.attention.heads * size, spec.attention.kv_heads * size
    tapped = len(spec.taps) * plan.target.hidden
    return EagleWeights(
        embedding=own.embedding(),
        tap_norms=tuple(own.norm(norm, tapped // len(spec.tap_norms)) for norm in spec.tap_norms),
        fuse=own.unrounded(["fc"], hidden, tapped),  # the residual stream's outliers would swamp their groups
        token_norm=own.norm(f"{name}.input_layernorm", hidden),
        state_norm=own.norm(f"{name}.hidden_norm", hidden),
        query=own.matrix([f"{attention}.q_proj"], queries, 2 * hidden),
        key=own.matrix([f"{attention}.k_proj"], keys, 2 * hidden),
        value=own.matrix([f"{attention}.v_proj"], keys, 2 * hidden),
        query_norm=own.norm(f"{attention}.q_norm", size) if normed else None,
        key_norm=own.norm(f"{attention}.k_norm", size) if normed else None,
        output=own.matrix([f"{attention}.o_proj"], hidden, queries),
        mlp_norm=own.norm(f"{name}.post_attention_layernorm", hidden),
        gate_up=own.matrix([f"{mlp}.gate_proj", f"{mlp}.up_proj"], inner, hidden),
        down=own.matrix([f"{mlp}.down_proj"], hidden, inner),
        norm=own.norm("norm", hidden),
        head=own.output_head(spec.draft_vocab),
    )
