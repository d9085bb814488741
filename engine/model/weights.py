"""A model's weights in a back end's layout, and how they get there."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.checkpoint import quantized
from engine.checkpoint.files import fetch_weights
from engine.checkpoint.progress import Progress
from engine.checkpoint.spec import ModelSpec
from engine.checkpoint.tensors import Checkpoint, DummyCheckpoint, StoredCheckpoint
from engine.config import Config, SpeculativeConfig
from engine.errors import StartupError
from engine.model.shard import WHOLE, Shard
from forerun_kernels.protocol import Kernels, Matrix, Quantized

logger = logging.getLogger("forerun.model")

GROUP_SIZES: Mapping[int, int] = MappingProxyType({8: 64, 4: 32})
"""Inputs that share a scale, by bits a weight."""


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Matrix
    output: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None


@dataclass(frozen=True)
class Weights:
    embedding: Matrix
    layers: tuple[Layer, ...]
    norm: Tensor
    head: Matrix  # the embedding itself, if they are tied

    @property
    def nbytes(self) -> int:
        ends = self.embedding.nbytes + self.norm.nbytes + (0 if self.head is self.embedding else self.head.nbytes)
        return ends + sum(part.nbytes for layer in self.layers for part in layer if part is not None)

    def quantized(self, kernels: Kernels[Any, Any], bits: int) -> "Weights":
        """A copy with every matrix rounded to `bits`. The norms are shared. Not for a quantized checkpoint."""

        def rounded(matrix: Matrix) -> Matrix:
            return round_matrix(matrix, kernels, bits)

        embedding = rounded(self.embedding)
        layers = tuple(
            old._replace(
                qkv=rounded(old.qkv), output=rounded(old.output), gate_up=rounded(old.gate_up), down=rounded(old.down)
            )
            for old in self.layers
        )
        return Weights(embedding, layers, self.norm, embedding if self.head is self.embedding else rounded(self.head))


def load_weights(
    spec: ModelSpec, config: Config, kernels: Kernels[Any, Any], bits: int | None = None, shard: Shard = WHOLE
) -> Weights:
    """Read, pack and, given `bits`, round one matrix at a time, so that memory holds about one copy of the shard.

    A quantized checkpoint stays as it is, whatever `bits` says.
    """
    dtype, dummy = getattr(torch, spec.dtype), config.load_format == "dummy"
    if stored := spec.quantization:
        logger.info("Loading %s in %d-bit %s", spec.source, stored.bits, stored.method.upper())
        bits = stored.bits if dummy else None
    else:
        logger.info("Loading %s in %s", spec.source, spec.dtype if bits is None else f"int{bits}")
    checkpoint: Checkpoint
    if dummy:
        checkpoint = DummyCheckpoint(dtype)
    else:
        checkpoint = StoredCheckpoint(spec.source, fetch_weights(spec, config.download_dir))
    return _Loader(spec, checkpoint, kernels, bits, torch.empty(0, dtype=dtype), shard).weights()


def draft_bits(config: SpeculativeConfig, auto: int = 8) -> int | None:
    """What a draft's weights are rounded to, if at all."""
    return {"auto": auto, "int8": 8, "int4": 4, "none": None}[config.quantization]


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def round_matrix(matrix: Matrix, kernels: Kernels[Any, Any], bits: int) -> Matrix:
    return kernels.quantize(matrix, bits, GROUP_SIZES[bits])


class _Cut(NamedTuple):
    """What a rank keeps of one side of a stored projection."""

    size: int
    start: int
    stop: int

    @classmethod
    def of(cls, size: int, kept: range, unit: int = 1) -> "_Cut":
        return cls(size * unit, kept.start * unit, kept.stop * unit)


_Outputs = Sequence[tuple[str, _Cut]]


def _fuse(name: str, outputs: _Outputs) -> _Outputs:
    """The same outputs, where one stored projection has them all."""
    sizes = [cut.size for _, cut in outputs]
    return [
        (name, _Cut(sum(sizes), sum(sizes[:index]) + cut.start, sum(sizes[:index]) + cut.stop))
        for index, (_, cut) in enumerate(outputs)
    ]


@dataclass(frozen=True)
class _Loader:
    spec: ModelSpec
    checkpoint: Checkpoint
    kernels: Kernels[Any, Any]
    bits: int | None
    staging: Tensor  # reused, because malloc keeps the memory of many passing copies
    shard: Shard

    def weights(self) -> Weights:
        spec = self.spec
        vocab = _Cut.of(spec.vocab, self.shard.part(spec.vocab))
        # The largest matrices go first, while their passing second copy cannot raise the peak.
        embedding = self._matrix([("model.embed_tokens", vocab)], self._hidden)
        head = embedding if spec.tied_embeddings else self._matrix([("lm_head", vocab)], self._hidden)
        indices = Progress(range(spec.layers), desc="Loading layers", unit="layer")
        layers = tuple(self._layer(f"model.layers.{index}") for index in indices)
        return Weights(embedding, layers, self._norm("model.norm", spec.hidden), head)

    @property
    def _hidden(self) -> _Cut:
        return _Cut(self.spec.hidden, 0, self.spec.hidden)

    def _layer(self, name: str) -> Layer:
        spec, shard, hidden, attention, mlp = self.spec, self.shard, self._hidden, f"{name}.self_attn", f"{name}.mlp"
        queries = _Cut.of(spec.heads, shard.heads(spec), spec.head_dim)
        keys = _Cut.of(spec.kv_heads, shard.kv_heads(spec), spec.head_dim)
        inner = _Cut.of(spec.intermediate, shard.part(spec.intermediate))
        qkv: _Outputs = (f"{attention}.q_proj", queries), (f"{attention}.k_proj", keys), (f"{attention}.v_proj", keys)
        gate_up: _Outputs = (f"{mlp}.gate_proj", inner), (f"{mlp}.up_proj", inner)
        if spec.fused:
            qkv, gate_up = _fuse(f"{attention}.qkv_proj", qkv), _fuse(f"{mlp}.gate_up_proj", gate_up)
        first = shard.rank == 0  # where the ranks' results are added up, only one of them adds the bias
        return Layer(
            attention_norm=self._norm(f"{name}.input_layernorm", spec.hidden),
            qkv=self._matrix(qkv, hidden, spec.attention_bias),
            output=self._matrix([(f"{attention}.o_proj", hidden)], queries, spec.output_bias and first),
            mlp_norm=self._norm(f"{name}.post_attention_layernorm", spec.hidden),
            gate_up=self._matrix(gate_up, hidden, spec.mlp_bias),
            down=self._matrix([(f"{mlp}.down_proj", hidden)], inner, spec.mlp_bias and first),
            query_norm=self._norm(f"{attention}.q_norm", spec.head_dim) if spec.head_norms else None,
            key_norm=self._norm(f"{attention}.k_norm", spec.head_dim) if spec.head_norms else None,
        )

    def _norm(self, name: str, width: int) -> Tensor:
        return self.checkpoint.read(f"{name}.weight", (width,)).to(self.kernels.device, torch.float32, copy=True)

    def _matrix(self, outputs: _Outputs, inputs: _Cut, biased: bool = False) -> Matrix:
        """The named projections of one input, stacked into one matrix."""
        bias = torch.cat(self._parts(outputs, "bias")).float() if biased else None
        if (codes := self._quantized(outputs, inputs)) is not None:
            return self.kernels.pack(codes, bias)
        parts = [part[:, inputs.start : inputs.stop] for part in self._parts(outputs, "weight", inputs.size)]
        matrix = self.kernels.pack(self._stack(parts), bias)
        return matrix if self.bits is None else round_matrix(matrix, self.kernels, self.bits)

    def _parts(self, outputs: _Outputs, kind: str, *inputs: int) -> list[Tensor]:
        """Views of mapped files, so the other ranks' outputs are never read."""
        read = self.checkpoint.read
        return [read(f"{name}.{kind}", (cut.size, *inputs))[cut.start : cut.stop] for name, cut in outputs]

    def _quantized(self, outputs: _Outputs, inputs: _Cut) -> Quantized | None:
        if (settings := self.spec.quantization) is None:
            return None
        stored = {
            name: quantized.read_quantized(self.checkpoint, name, cut.size, inputs.size, settings)
            for name, cut in dict(outputs).items()
        }
        parts = [quantized.take_outputs(whole, cut.start, cut.stop) for name, cut in outputs if (whole := stored[name])]
        if not parts:
            return None
        if len(parts) < len(outputs):
            raise StartupError(f"{self.spec.source} quantizes only some of {', '.join(stored)}, which run as one.")
        stacked = quantized.stack(parts)
        is_cut = inputs.stop - inputs.start < inputs.size
        return quantized.take_inputs(stacked, inputs.start, inputs.stop) if is_cut else stacked

    def _stack(self, parts: list[Tensor]) -> Tensor:
        """Contiguous, in the model's dtype, and valid until the next call."""
        if len(parts) == 1 and parts[0].dtype == self.staging.dtype and parts[0].is_contiguous():
            return parts[0]
        return torch.cat(parts, out=self.staging.resize_(sum(map(len, parts)), parts[0].shape[1]))
