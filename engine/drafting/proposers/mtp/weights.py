"""The weights of a checkpoint's own MTP head, whole, and what it takes over from the target."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

from torch import Tensor

from engine.checkpoint.layers import Attention, Projection
from engine.checkpoint.projections import Cut, Weight
from engine.checkpoint.spec import ModelSpec
from engine.model.layers.layer import Layer
from engine.model.loader import Loader, Rounding, round_matrix
from engine.model.shard import WHOLE
from engine.model.weights import Weights, draft_bits, open_checkpoint
from engine.plan import Plan
from forerun_kernels.protocol import Kernels, Matrix


class Ends(NamedTuple):
    embedding: Matrix
    head: Matrix


@dataclass(frozen=True)
class MtpWeights:
    ends: Ends
    token_norm: Tensor
    state_norm: Tensor
    join: Matrix
    layer: Layer
    keys_and_values: Matrix  # once more, apart from the queries
    norm: Tensor

    def nbytes(self, target: Weights) -> int:
        """What it adds to the target's."""
        own = {id(each): each for each in self.ends if each is not target.embedding and each is not target.head}
        inner = Weights(self.join, (self.layer,), self.norm, self.keys_and_values)
        return inner.nbytes + sum(each.nbytes for each in own.values())


class _MixedLoader(Loader):
    """Rounds only the matrices that are stored as floats, as a head often is in a quantized checkpoint."""

    def _pack(self, weight: Weight, bias: Tensor | None, rounding: Rounding | None) -> Matrix:
        return super()._pack(weight, bias, rounding if isinstance(weight, Tensor) else None)


def open_loader(spec: ModelSpec, plan: Plan, kernels: Kernels[Any, Any], bits: int | None) -> Loader:
    rounding = partial(round_matrix, kernels=kernels, bits=bits) if bits else None
    return _MixedLoader(open_checkpoint(spec, plan.config, bits), kernels, WHOLE, rounding, rounding)


def load_mtp_weights(spec: ModelSpec, plan: Plan, kernels: Kernels[Any, Any], target: Weights) -> MtpWeights:
    head, attention = spec.mtp, cast(Attention, spec.mixers[0])
    assert head
    loader = open_loader(spec, plan, kernels, draft_bits(plan.config.speculative_config))
    hidden, kv = loader.hidden, Cut.of(attention.kv_heads * attention.head_dim)
    return MtpWeights(
        token_norm=loader.norm(head.token_norm, spec.hidden),
        state_norm=loader.norm(head.state_norm, spec.hidden),
        # The outliers of the target's states would swamp their groups.
        join=loader.matrix([(head.join, hidden)], Cut.of(2 * spec.hidden), exact=True),
        layer=Layer.load(head.layer, loader),
        keys_and_values=loader.matrix([(attention.key, kv), (attention.value, kv)], hidden),
        norm=loader.norm(head.norm, spec.hidden),
        ends=_ends(plan, kernels, target, _own_embedding(loader, head.prefix)),
    )


def _own_embedding(loader: Loader, prefix: str) -> Matrix | None:
    """What `mtp_use_dedicated_embeddings` stands for."""
    name = f"{prefix}embed_tokens"
    stored = loader.projections.checkpoint.has_prefix(name)
    return loader.table(name, Cut.of(loader.vocab), loader.hidden) if stored else None


def _ends(plan: Plan, kernels: Kernels[Any, Any], target: Weights, embedding: Matrix | None) -> Ends:
    """The output head is most of a guess's cost, so it gets a narrower copy. A rank's shards are of no use."""
    spec, config, whole = plan.target, plan.config.speculative_config, plan.config.tensor_parallel_size == 1
    bits, vocab = draft_bits(config, auto=4), Cut.of(spec.vocab)
    if whole and (bits is None or (plan.target_bits or 16) <= bits):
        return Ends(embedding or target.embedding, target.head)
    if whole and bits and not spec.quantization:
        return Ends(embedding or target.embedding, round_matrix(target.head, kernels, bits))
    loader, name = open_loader(spec, plan, kernels, bits), "model.embed_tokens" if spec.tied_embeddings else "lm_head"
    head = loader.matrix([(Projection(name), vocab)], loader.hidden)
    if whole:  # the checkpoint may have quantized this too
        return Ends(embedding or target.embedding, min(target.head, head, key=lambda each: each.nbytes))
    wide = draft_bits(config)
    loader = replace(loader, table_rounding=partial(round_matrix, kernels=kernels, bits=wide) if wide else None)
    return Ends(embedding or loader.table("model.embed_tokens", vocab, loader.hidden), head)
