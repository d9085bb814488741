"""Runs a sample text through a model one layer at a time, and measures the inputs of each matrix."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engine.checkpoint.spec import ModelSpec
from engine.model.cache import KVCache
from engine.model.forward import ForwardPass
from engine.model.inputs import PASS_ROWS, Span
from engine.model.layers.context import Stage
from engine.model.layers.layer import Layer
from engine.model.padding import new_inputs
from engine.model.rounding.sample_text import SAMPLE_TEXTS
from engine.model.shard import WHOLE, Group
from engine.model.weights import Weights
from engine.tokenizer_spec import TokenizerSpec
from forerun_kernels.protocol import Kernels, Matrix

_BLOCK_SIZE = 16

Energies = dict[int, NDArray[np.float32]]
"""By a matrix's `id`, the sum of the squares of each of its inputs."""


def sample_tokens(spec: ModelSpec, tokenizer: TokenizerSpec) -> list[list[int]]:
    """With the special tokens that begin a text, without which some models go astray."""
    encoder = tokenizer.backend_tokenizer
    encoder.no_padding()
    encoder.enable_truncation(min(PASS_ROWS, spec.max_positions))
    return [encoder.encode(text).ids for text in SAMPLE_TEXTS]


class Calibration:
    """With a `group`, every rank must make the same calls. No setting but the model's own reaches the result."""

    def __init__(
        self,
        spec: ModelSpec,
        ends: Weights,
        kernels: Kernels[Any, Any],
        group: Group | None,
        texts: Sequence[list[int]],
    ) -> None:
        self._meter = _Meter(kernels)
        spec, blocks = replace(spec, fp8_cache=False), PASS_ROWS // _BLOCK_SIZE
        cache = KVCache(spec, kernels, blocks * len(texts), _BLOCK_SIZE, group.shard if group else WHOLE)
        metered = cast(Kernels[Any, Any], self._meter)
        self._passes = [_PausedPass(spec, ends, cache, metered, PASS_ROWS, group) for _ in texts]
        for index, (each, tokens) in enumerate(zip(self._passes, texts, strict=True)):
            each.begin(Span(tokens, 0, range(index * blocks, (index + 1) * blocks), 0))

    def measure(self, layer: Layer) -> Energies:
        """Takes the layers in order. Experts see too few rows each, and are not measured."""
        self._meter.energies = {}
        for each in self._passes:
            each.advance(layer)
        return self._meter.energies

    def measure_head(self) -> NDArray[np.float32]:
        """After the last layer."""
        return np.sum([_energy(each.head_inputs()) for each in self._passes], axis=0)


@dataclass
class _Meter:
    """Stands in for the kernels."""

    kernels: Kernels[Any, Any]
    energies: Energies = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.kernels, name)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool = False) -> None:
        self.energies[id(matrix)] = self.energies.get(id(matrix), 0) + _energy(x)
        self.kernels.linear(x, matrix, out, add)


class _PausedPass(ForwardPass):
    """A pass that waits for each layer to be loaded."""

    def begin(self, span: Span) -> None:
        inputs = new_inputs(self.kernels, PASS_ROWS, PASS_ROWS, _BLOCK_SIZE, self.cache.blocks, self.spec.recurrent)
        self._next = self._context(inputs.views(*inputs.stage([span]))[0])
        _run(self._embed(self._next))

    def advance(self, layer: Layer) -> None:
        context, self._next = self._next, self._next._replace(layer=self._next.layer + 1)
        _run(layer.mixer.stages(context, context.stream))
        _run(layer.row_stages(context))

    def head_inputs(self) -> Tensor:
        context, normed = self._next, self._next.buffer("normed", self.spec.hidden)
        context.norm(context.stream, self.weights.norm, normed)
        return normed


def _energy(x: Tensor) -> NDArray[np.float32]:
    """numpy adds the rows in order. torch's order depends on the threads, and replicas must round alike."""
    return np.square(x.cpu().float().numpy()).sum(0)


def _run(stages: Iterable[Stage]) -> None:
    for stage in stages:
        stage.run()
