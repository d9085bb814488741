"""Drafts from a smaller model, or from a rounded copy of the target (`self`).

The model samples with the target's rule and noise, so the two agree wherever their logits are close.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from engine.model import device
from engine.model.decoder import Decoder, Span
from engine.proposers.interface import Context, Guess
from kernels.protocol import Kernels
from kernels.sampling import NO_TOKEN

_MARGIN_GRADES = (0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 9.0)


@dataclass
class _Progress:
    valid: int = 0  # committed tokens whose KV this model has
    ahead: list[int] = field(default_factory=list)  # what it has read past them in this step


class ModelProposer:
    """A draft model whose own KV cache uses the target's block ids, and is filled only when it is needed."""

    recurrent = False

    def __init__(
        self, decoder: Decoder, kernels: Kernels[Any, Any], max_len: int, blocks: int, block_size: int
    ) -> None:
        self._decoder = decoder
        self._kernels = kernels
        self._max_len = max_len
        self._block_size = block_size
        self._filled = np.zeros(blocks, dtype=bool)  # whole blocks of committed tokens with valid draft KV
        self._progress: dict[str, _Progress] = {}

    def backlog(self, context: Context) -> int | None:
        known = len(context.tokens) + len(context.draft)
        if known >= self._max_len:
            return None
        progress = self._progress_of(context)
        return known - progress.valid - len(progress.ahead)

    def catch_up(self, context: Context, count: int) -> None:
        self._decoder.forward([self._read(context, count, logits=0)])
        device.wait(self._kernels)
        self._confirm(context, self._progress_of(context))  # at once, for other requests with this prefix

    def guess(self, contexts: Sequence[Context]) -> list[Guess | None]:
        logits = self._decoder.forward([self._read(context, self._max_len, logits=1) for context in contexts])
        return choose(self._kernels, logits, contexts)

    def observe(self, contexts: Sequence[Context], spans: Sequence[Span]) -> None:
        pass

    def settle(self, context: Context) -> None:
        if (progress := self._progress.get(context.request.id)) and progress.ahead:
            self._confirm(context, progress)
            progress.ahead.clear()

    def forget(self, context: Context) -> None:
        self._progress.pop(context.request.id, None)

    def blocks_reused(self, blocks: Sequence[int]) -> None:
        self._filled[list(blocks)] = False

    def _progress_of(self, context: Context) -> _Progress:
        progress = self._progress.setdefault(context.request.id, _Progress())
        if not progress.ahead:
            progress.valid = self._inherited(context, progress.valid)
        return progress

    def _inherited(self, context: Context, valid: int) -> int:
        """Skip the blocks that were filled for another request with the same prefix."""
        block = valid // self._block_size
        while block < context.computed // self._block_size and self._filled[context.blocks[block]]:
            block += 1
        return max(valid, block * self._block_size)

    def _confirm(self, context: Context, progress: _Progress) -> None:
        """Keep what was read ahead as far as it equals the tokens that the target has computed."""
        start = progress.valid
        for token in progress.ahead:
            if progress.valid == context.computed or token != context.tokens[progress.valid]:
                break
            progress.valid += 1
        del progress.ahead[: progress.valid - start]
        self._filled[context.blocks[start // self._block_size : progress.valid // self._block_size]] = True

    def _read(self, context: Context, most: int, logits: int) -> Span:
        progress = self._progress_of(context)
        start = progress.valid + len(progress.ahead)
        tokens = (context.tokens[start : start + most] + context.draft[max(0, start - len(context.tokens)) :])[:most]
        progress.ahead += tokens
        return Span(tokens, start, context.blocks, logits)


class SelfProposer(ModelProposer):
    """Runs on the target's KV cache. It writes only past what is computed, and verification overwrites that."""

    def _inherited(self, context: Context, valid: int) -> int:
        return context.computed


def choose(kernels: Kernels[Any, Any], logits: Tensor, contexts: Sequence[Context]) -> list[Guess | None]:
    """From a draft model's logits [contexts, vocab], as the target would from its own."""
    return [
        None if token == NO_TOKEN else Guess(token, bisect(_MARGIN_GRADES, margin), _prior(margin))
        for token, margin, *_ in kernels.sample(logits, [context.sample_row() for context in contexts])
    ]


def _prior(margin: float) -> float:
    return 0.99 - 0.6 * math.exp(-margin / 2.5)
