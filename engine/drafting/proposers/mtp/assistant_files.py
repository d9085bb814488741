"""Gemma 4's MTP head, which is published as a checkpoint of its own: the assistant."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.checkpoint.files import CONFIG, ModelFiles
from engine.checkpoint.layers import Attention, Projection
from engine.checkpoint.model_config import ModelConfig
from engine.checkpoint.projections import Cut
from engine.checkpoint.spec import ModelSpec
from engine.drafting.proposers.mtp.weights import open_loader
from engine.errors import StartupError
from engine.model.loader import Loader
from engine.model.weights import Weights, draft_bits, load_ends, load_layers
from engine.plan import DraftSpec, Plan
from forerun_kernels.protocol import Kernels, Matrix

_TEXT_TYPES = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}
_ORDERING = "masked_embedding.token_ordering"


class Clusters(NamedTuple):
    """Only the tokens of the `top_k` clusters whose centroids score highest get logits."""

    centroids: Matrix
    tokens: Tensor  # int32 [clusters, vocab / clusters]
    top_k: int


@dataclass(frozen=True)
class Assistant:
    spec: ModelSpec
    weights: Weights  # whose embedding is the output head alone, since tokens are embedded by the target's
    join: Matrix  # from the token's embedding and the state, to the assistant's width
    widen: Matrix  # and back, to the next state
    clusters: Clusters | None

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes + self.join.nbytes + self.widen.nbytes


def is_assistant(files: ModelFiles) -> bool:
    return str((files.read_json(CONFIG) or {}).get("model_type")) in _TEXT_TYPES


def read_assistant(plan: Plan, files: ModelFiles) -> DraftSpec:
    # These load transformers, which the worker has no use for.
    from engine.checkpoint.config_json import join_settings, model_config
    from engine.checkpoint.families import gemma4

    source, target, stored = files.source, plan.target, files.read_json(CONFIG) or {}
    if plan.config.tensor_parallel_size > 1:
        raise StartupError(
            f"{source} reads the target's KV, and cannot do so across ranks; drop it, or --tensor-parallel-size."
        )
    if not isinstance(text := stored.get("text_config"), dict):
        raise StartupError(f"text_config of {source} must be a JSON object, not {text!r}.")
    kind = {"model_type": _TEXT_TYPES[stored["model_type"]], "architectures": None}
    config = model_config(files, join_settings(source, stored | text | kind, {}), target.dtype)
    fit = config.size("backbone_hidden_size"), config.size("vocab_size")
    if fit != (target.hidden, target.vocab):
        raise StartupError(
            f"{source} is the assistant of a model with hidden_size {fit[0]} and vocab_size {fit[1]}, "
            f"but {target.source} has {target.hidden} and {target.vocab}."
        )
    spec = gemma4.read_assistant(config, target)
    for index, own in enumerate(spec.mixers):
        assert isinstance(own, Attention)
        read = target.mixers[own.kv_layer or 0]
        assert isinstance(read, Attention)
        if own.head_dim != read.head_dim or own.heads % read.kv_heads:
            raise StartupError(f"The heads in layer {index} of {source} do not fit the KV of {target.source}.")
    return DraftSpec("mtp", 1, spec, (len(target.layers),), _cluster_options(config))


def _cluster_options(config: ModelConfig) -> dict[str, int]:
    if not config.flag("use_ordered_embeddings"):
        return {}
    if config.size("vocab_size") % (count := config.size("num_centroids", 2048)):
        raise config.invalid("num_centroids", "a divisor of vocab_size")
    return {"count": count, "top_k": config.size("centroid_intermediate_top_k", 32, most=count)}


def load_assistant(plan: Plan, draft: DraftSpec, kernels: Kernels[Any, Any]) -> Assistant:
    assert draft.model
    loader = open_loader(draft.model, plan, kernels, draft_bits(plan.config.speculative_config))
    ends, wide = load_ends(loader, loader.rounding), plan.target.hidden
    return Assistant(
        draft.model,
        Weights(ends.head, tuple(load_layers(loader)), ends.norm, ends.head),
        loader.matrix([(Projection("pre_projection"), loader.hidden)], Cut.of(2 * wide), exact=True),
        loader.matrix([(Projection("post_projection"), Cut.of(wide))], loader.hidden, exact=True),
        _clusters(loader, plan.config.load_format == "dummy", **draft.options) if draft.options else None,
    )


def _clusters(loader: Loader, dummy: bool, count: int, top_k: int) -> Clusters:
    tokens = every = torch.arange(loader.vocab)
    if not dummy:
        tokens = loader.projections.checkpoint.read_as(_ORDERING, (loader.vocab,), torch.int64, torch.int32).long()
    if not torch.equal(tokens.sort().values, every):
        raise StartupError(f"{_ORDERING} of {loader.projections.spec.source} must name every token once.")
    centroids = loader.matrix([(Projection("masked_embedding.centroids"), Cut.of(count))], loader.hidden, exact=True)
    return Clusters(centroids, loader.keep(tokens.int().view(count, -1)), top_k)
