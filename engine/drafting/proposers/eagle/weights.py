"""An EAGLE-3 head's weights in a back end's layout."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from engine.checkpoint.files import fetch_weights
from engine.checkpoint.spec import ModelSpec
from engine.checkpoint.tensors import Checkpoint, DummyCheckpoint, StoredCheckpoint
from engine.config import Config
from engine.drafting.proposers.eagle.spec import EagleSpec
from engine.errors import StartupError
from engine.model.loader import round_matrix
from engine.model.weights import draft_bits
from forerun_kernels.protocol import Kernels, Matrix

logger = logging.getLogger("forerun.model")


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
    head: Matrix
    target_ids: Tensor  # int64 [draft vocab]


def load_eagle_weights(
    spec: EagleSpec, target: ModelSpec, config: Config, kernels: Kernels[Any, Any], target_embedding: Matrix
) -> EagleWeights:
    """A head without an embedding takes the target's, which is read again if `target_embedding` is only a shard."""
    bits = draft_bits(config.speculative_config)
    layer, hidden = spec.layer, spec.layer.hidden
    logger.info("Loading %s in %s", layer.source, layer.dtype if bits is None else f"int{bits}")
    own = _Reader.open(layer, config, kernels, bits)
    if "embed_tokens.weight" in own.checkpoint:
        embedding = own.matrix(["embed_tokens"], layer.vocab, hidden)
    elif (target_embedding.outputs, target_embedding.inputs) == (layer.vocab, hidden):
        embedding = target_embedding
    else:
        embedding = _Reader.open(target, config, kernels, bits).matrix(["model.embed_tokens"], layer.vocab, hidden)

    name = "midlayer" if "midlayer.hidden_norm.weight" in own.checkpoint else "layers.0"
    attention, mlp = f"{name}.self_attn", f"{name}.mlp"
    size, normed = spec.attention.head_dim, spec.attention.query_norm is not None
    queries, keys = spec.attention.heads * size, spec.attention.kv_heads * size
    tapped = len(spec.taps) * target.hidden
    return EagleWeights(
        embedding=embedding,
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
        gate_up=own.matrix([f"{mlp}.gate_proj", f"{mlp}.up_proj"], spec.intermediate, hidden),
        down=own.matrix([f"{mlp}.down_proj"], hidden, spec.intermediate),
        norm=own.norm("norm", hidden),
        head=own.matrix(["lm_head"], spec.draft_vocab, hidden),
        target_ids=_target_ids(spec, own.paths).to(kernels.device),
    )


@dataclass(frozen=True)
class _Reader:
    paths: Sequence[Path]  # none for dummy weights
    checkpoint: Checkpoint
    dtype: torch.dtype
    kernels: Kernels[Any, Any]
    bits: int | None

    @classmethod
    def open(cls, spec: ModelSpec, config: Config, kernels: Kernels[Any, Any], bits: int | None) -> "_Reader":
        dtype = getattr(torch, spec.dtype)
        paths = [] if config.load_format == "dummy" else fetch_weights(spec, config.download_dir)
        return cls(
            paths, StoredCheckpoint(spec.source, paths) if paths else DummyCheckpoint(dtype), dtype, kernels, bits
        )

    def norm(self, name: str, width: int) -> Tensor:
        return self.checkpoint.read(f"{name}.weight", (width,)).to(self.kernels.device, torch.float32, copy=True)

    def matrix(self, names: Sequence[str], outputs: int, inputs: int) -> Matrix:
        matrix = self.unrounded(names, outputs, inputs)
        return matrix if self.bits is None else round_matrix(matrix, self.kernels, self.bits)

    def unrounded(self, names: Sequence[str], outputs: int, inputs: int) -> Matrix:
        """The named projections, each [outputs, inputs], stacked."""
        weight = torch.cat([self.checkpoint.read(f"{name}.weight", (outputs, inputs)) for name in names])
        biased = f"{names[0]}.bias" in self.checkpoint
        bias = torch.cat([self.checkpoint.read(f"{name}.bias", (outputs,)) for name in names]) if biased else None
        return self.kernels.pack(weight.to(self.dtype), None if bias is None else bias.float())


def _target_ids(spec: EagleSpec, paths: Sequence[Path]) -> Tensor:
    """d2t holds the distance from each draft id to the target's. A head with the whole vocabulary may lack it."""
    ids, vocab = torch.arange(spec.draft_vocab), spec.layer.vocab
    offsets = torch.zeros_like(ids) if spec.draft_vocab == vocab or not paths else None
    for path in paths:
        with safe_open(path, framework="pt") as file:
            if "d2t" in file.keys():  # noqa: SIM118  (it is no mapping)
                offsets = file.get_tensor("d2t").long()
    if offsets is None or offsets.shape != ids.shape or not 0 <= (ids + offsets).min() <= (ids + offsets).max() < vocab:
        raise StartupError(
            f"The EAGLE-3 head {spec.layer.source} needs a tensor d2t that maps its {len(ids)} tokens to ids "
            f"below {vocab}."
        )
    return ids + offsets
