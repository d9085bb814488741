"""Brings the KV of a tree's accepted path to the slots that plain decoding would have used."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from engine.model.cache import KVCache
from engine.model.inputs import Move
from engine.model.layers.delta_net import RecurrentCache
from forerun_kernels.protocol import MAX_MOVES, Kernels
from forerun_kernels.transfer import upload


class Mover:
    """One captured program, for all of a cache's layers."""

    def __init__(self, kernels: Kernels[Any, Any], cache: KVCache) -> None:
        self._block_size = cache.block_size
        self._staged = torch.full((2, MAX_MOVES), -1, dtype=torch.int32, device=kernels.device)
        # Layers may share a cache, and a second move would overwrite the first with other nodes.
        layers = {id(layer): layer for layer in cache.layers if not isinstance(layer, RecurrentCache)}

        def launch() -> None:
            for layer in layers.values():
                kernels.move(layer, *self._staged)

        self._run = kernels.capture(launch)

    def move(self, moves: Sequence[Move]) -> None:
        pairs = [pair for move in moves for pair in self._pairs(move)]
        for first in range(0, len(pairs), MAX_MOVES):
            some, staged = pairs[first : first + MAX_MOVES], np.full((2, MAX_MOVES), -1, np.int32)
            staged.T[: len(some)] = some
            self._staged.copy_(upload(staged, self._staged.device))
            self._run()

    def _pairs(self, move: Move) -> Iterator[tuple[int, int]]:
        """Each source and its target, counted from the cache's start."""
        (blocks, start, slots), size = move, self._block_size
        least = start
        for target, source in enumerate(slots, start):
            if not 0 <= least <= source < len(blocks) * size:
                raise ValueError(f"The slots {list(slots)} do not rise from {start} within {len(blocks)} blocks.")
            least = source + 1
            if source != target:
                yield blocks[source // size] * size + source % size, blocks[target // size] * size + target % size
