"""Loads a rank's shard of the target, and chooses the bits of each of its matrices."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine.model.layers.layer import Layer
from engine.model.loader import GROUP_SIZES, Loader
from engine.model.rounding.calibration import Calibration, Energies, sample_tokens
from engine.model.rounding.columns import WIDE_GROUP, plan_columns, weigh
from engine.model.shard import WHOLE, Group
from engine.model.weights import Weights, load_ends, load_layers, load_weights, megabytes, open_checkpoint
from engine.plan import Plan
from forerun_kernels.protocol import Columns, Kernels, Matrix

logger = logging.getLogger("forerun.model")

Exchange = Callable[[Any], list[Any]]
"""Waits for all ranks, however long they take, and returns the value of each."""


def load_target(
    plan: Plan, kernels: Kernels[Any, Any], group: Group | None = None, exchange: Exchange = lambda own: [own]
) -> Weights:
    """Every rank must call this. At most one layer of the shard is held unrounded."""
    spec, bits, shard = plan.target, plan.target_bits, group.shard if group else WHOLE
    if bits is None:
        return load_weights(spec, plan.config, kernels, shard=shard)
    began, rounder = time.monotonic(), _Rounder(kernels)
    projections = open_checkpoint(spec, plan.config, bits)
    loader = Loader(projections, kernels, shard, rounder.to_8_bits if bits == 8 else None, rounder.to_8_bits)
    weights = load_ends(loader, rounder.to_8_bits)
    if bits == 8:
        weights = replace(weights, layers=tuple(load_layers(loader)))
    else:
        exchange(None)  # a collective cannot wait for a rank that still loads
        calibration = Calibration(spec, weights, kernels, group, sample_tokens(spec, plan.tokenizer))
        layers = tuple(_calibrated(load_layers(loader), calibration, rounder, exchange))
        head = rounder.head_to_4_bits(calibration.measure_head(), weights.head)
        weights = Weights(head if spec.tied_embeddings else weights.embedding, layers, weights.norm, head)
    size, saved = map(sum, zip(*exchange((weights.nbytes, rounder.saved)), strict=True))
    sizes = map(megabytes, (size, size + saved, saved))
    seconds = time.monotonic() - began
    logger.info(
        "Rounded to int%d in %.0f s: the target takes %s in place of %s, which saves %s.", bits, seconds, *sizes
    )
    return weights


@dataclass
class _Rounder:
    kernels: Kernels[Any, Any]
    saved: int = 0  # bytes

    def to_8_bits(self, matrix: Matrix) -> Matrix:
        return self._round(matrix, 8, WIDE_GROUP)

    def to_4_bits(self, energies: Energies, matrix: Matrix) -> Matrix:
        """An expert cannot have refined inputs, and gets narrow groups instead."""
        if id(matrix) not in energies:
            return self._round(matrix, 4, GROUP_SIZES[4])
        return self._round(matrix, 4, *plan_columns(energies[id(matrix)]))

    def head_to_4_bits(self, energy: NDArray[np.float32], head: Matrix) -> Matrix:
        """Nor can a head, which may be the embedding too."""
        return self._round(head, 4, GROUP_SIZES[4], Columns(torch.from_numpy(weigh(energy))))

    def _round(self, matrix: Matrix, bits: int, group_size: int, columns: Columns | None = None) -> Matrix:
        rounded = self.kernels.quantize(matrix, bits, group_size, columns)
        self.saved += matrix.nbytes - rounded.nbytes
        return rounded


def _calibrated(
    layers: Iterator[Layer], calibration: Calibration, rounder: _Rounder, exchange: Exchange
) -> Iterator[Layer]:
    for layer in layers:
        exchange(None)
        rounded = layer.rounded(partial(rounder.to_4_bits, calibration.measure(layer)), rounder.kernels)
        del layer  # before the next is loaded
        yield rounded
