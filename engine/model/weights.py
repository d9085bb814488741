"""A model's weights in a back end's layout, and how they get there."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.checkpoint.files import fetch_weights
from engine.checkpoint.layers import Projection
from engine.checkpoint.progress import Progress
from engine.checkpoint.projections import Cut, Projections
from engine.checkpoint.spec import ModelSpec
from engine.checkpoint.tensors import Checkpoint, DummyCheckpoint, StoredCheckpoint
from engine.config import Config, SpeculativeConfig
from engine.model.layers.layer import Layer
from engine.model.loader import Loader, Rounding, round_matrix, rounded_bytes
from engine.model.shard import WHOLE, Shard
from forerun_kernels.protocol import Kernels, Matrix

logger = logging.getLogger("forerun.model")


@dataclass(frozen=True)
class Weights:
    embedding: Matrix
    layers: tuple[Layer, ...]
    norm: Tensor
    head: Matrix  # the embedding itself, if they are tied

    @property
    def nbytes(self) -> int:
        return _nbytes((self.embedding, self.layers, self.norm, None if self.head is self.embedding else self.head))

    @property
    def streamed_bytes(self) -> int:
        """Without an embedding that is only looked up."""
        return _nbytes((self.layers, self.norm, self.head))

    def quantized(self, kernels: Kernels[Any, Any], bits: int) -> "Weights":
        """A copy with the large matrices rounded to `bits`. The rest is shared. Only of floats or of 8 bits."""
        return self._rounded(partial(round_matrix, kernels=kernels, bits=bits), kernels)

    def quantized_bytes(self, kernels: Kernels[Any, Any], bits: int) -> int:
        """What `quantized` would add to memory, but for the back end's padding."""
        sizes = []

        def count(matrix: Matrix) -> Matrix:
            sizes.append(rounded_bytes(matrix, bits))
            return matrix

        self._rounded(count, kernels)
        return sum(sizes)

    def _rounded(self, rounded: Rounding, kernels: Kernels[Any, Any]) -> "Weights":
        embedding, layers = rounded(self.embedding), tuple(layer.rounded(rounded, kernels) for layer in self.layers)
        return Weights(embedding, layers, self.norm, embedding if self.head is self.embedding else rounded(self.head))


def load_weights(
    spec: ModelSpec, config: Config, kernels: Kernels[Any, Any], bits: int | None = None, shard: Shard = WHOLE
) -> Weights:
    """Read, pack and, given `bits`, round one matrix at a time, so that memory holds about one copy of the shard.

    A quantized checkpoint stays as it is, whatever `bits` says.
    """
    bits = None if spec.quantization else bits
    rounding = partial(round_matrix, kernels=kernels, bits=bits) if bits else None
    loader = Loader(open_checkpoint(spec, config, bits), kernels, shard, rounding)
    weights = replace(load_ends(loader, rounding), layers=tuple(load_layers(loader)))
    if change := loader.projections.rounding.describe():
        logger.warning("In %s, %s", spec.source, change)
    return weights


def open_checkpoint(spec: ModelSpec, config: Config, bits: int | None) -> Projections:
    dtype = getattr(torch, spec.dtype)
    logger.info("Loading %s in %s", spec.source, spec.quantization or (spec.dtype if bits is None else f"int{bits}"))
    checkpoint: Checkpoint
    if config.load_format == "dummy":
        checkpoint = DummyCheckpoint(dtype)
    else:
        checkpoint = StoredCheckpoint(spec.source, fetch_weights(spec, config.download_dir))
    return Projections(spec, checkpoint, torch.empty(0, dtype=dtype))


def load_ends(loader: Loader, rounding: Rounding | None) -> Weights:
    """All but the layers. These largest matrices go first, while their passing second copy cannot raise the peak."""
    spec, loader = loader.projections.spec, replace(loader, rounding=rounding, table_rounding=rounding)
    vocab = Cut.of(spec.vocab, loader.shard.part(spec.vocab))
    embedding = loader.table("model.embed_tokens", vocab, loader.hidden)
    scored = Cut.of(spec.vocab, loader.shard.part(spec.logits))
    if not spec.tied_embeddings:
        head = loader.matrix([(Projection("lm_head"), scored)], loader.hidden)
    else:
        head = loader.table("model.embed_tokens", scored, loader.hidden) if spec.head_rows else embedding
    return Weights(embedding, (), loader.norm(spec.norm, spec.hidden), head)


def load_layers(loader: Loader) -> Iterator[Layer]:
    for layer in Progress(loader.projections.spec.layers, desc="Loading layers", unit="layer"):
        yield Layer.load(layer, loader)


def draft_bits(config: SpeculativeConfig, auto: int = 8) -> int | None:
    """What a draft's weights are rounded to, if at all."""
    return {"auto": auto, "int8": 8, "int4": 4, "none": None}[config.quantization]


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def _nbytes(part: Any) -> int:
    """Of the tensors and matrices in layers' fields."""
    if hasattr(part, "nbytes"):
        return part.nbytes
    if is_dataclass(part):
        return sum(_nbytes(value) for name, value in vars(part).items() if name not in ("spec", "grouped"))
    return sum(map(_nbytes, part)) if isinstance(part, tuple) else 0
