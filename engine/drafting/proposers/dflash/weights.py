"""A DFlash head's weights in a back end's layout."""

from typing import Any, NamedTuple

from torch import Tensor

from engine.drafting.proposers.dflash.spec import DFlashSpec
from engine.drafting.proposers.head_tensors import HeadTensors, OutputHead
from engine.model.weights import Weights
from engine.plan import Plan
from forerun_kernels.protocol import Kernels, Matrix


class DFlashLayer(NamedTuple):
    norm: Tensor
    query: Matrix  # apart from the next, which is all that the context needs
    key_value: Matrix
    query_norm: Tensor
    key_norm: Tensor
    output: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


class DFlashWeights(NamedTuple):
    embedding: Matrix
    fuse: Matrix
    context_norm: Tensor
    layers: tuple[DFlashLayer, ...]
    norm: Tensor
    head: OutputHead


def load_dflash_weights(spec: DFlashSpec, plan: Plan, kernels: Kernels[Any, Any], target: Weights) -> DFlashWeights:
    own, hidden = HeadTensors(spec.model, plan, kernels, target), spec.model.hidden
    return DFlashWeights(
        embedding=own.embedding(),
        # The residual stream's outliers would swamp their groups.
        fuse=own.unrounded(["fc"], hidden, len(spec.taps) * plan.target.hidden),
        context_norm=own.norm("hidden_norm", hidden),
        layers=tuple(_layer(spec, own, f"layers.{index}") for index in range(len(spec.model.layers))),
        norm=own.norm("norm", hidden),
        head=own.output_head(spec.draft_vocab),
    )


def _layer(spec: DFlashSpec, own: HeadTensors, name: str) -> DFlashLayer:
    hidden, inner, sizes = spec.model.hidden, spec.feed_forward.width, spec.attentions[0]
    queries, keys = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
    attention, mlp = f"{name}.self_attn", f"{name}.mlp"
    return DFlashLayer(
        norm=own.norm(f"{name}.input_layernorm", hidden),
        query=own.matrix([f"{attention}.q_proj"], queries, hidden),
        key_value=own.matrix([f"{attention}.k_proj", f"{attention}.v_proj"], keys, hidden),
        query_norm=own.norm(f"{attention}.q_norm", sizes.head_dim),
        key_norm=own.norm(f"{attention}.k_norm", sizes.head_dim),
        output=own.matrix([f"{attention}.o_proj"], hidden, queries),
        mlp_norm=own.norm(f"{name}.post_attention_layernorm", hidden),
        gate_up=own.matrix([f"{mlp}.gate_proj", f"{mlp}.up_proj"], inner, hidden),
        down=own.matrix([f"{mlp}.down_proj"], hidden, inner),
    )
