"""A batch's spans, cut into passes and staged where the kernels read them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun_kernels.protocol import Rows


class Span(NamedTuple):
    """Consecutive tokens of one sequence, the first at position `start`."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int] | NDArray[np.int32]  # the sequence's block table, which covers these tokens
    logits: int  # how many of the last tokens want logits


def cut_into_passes(spans: Sequence[Span], max_rows: int) -> Iterator[list[Span]]:
    """The same rows in the same order, at most `max_rows` at a time, with no empty span."""
    current: list[Span] = []
    free_rows = max_rows
    for span in spans:
        while len(span.tokens) > free_rows:
            if free_rows:
                head, span = _split(span, free_rows)
                current.append(head)
            yield current
            current, free_rows = [], max_rows
        if len(span.tokens):
            current.append(span)
            free_rows -= len(span.tokens)
    if current:
        yield current


def _split(span: Span, rows: int) -> tuple[Span, Span]:
    tail_logits = min(span.logits, len(span.tokens) - rows)
    return (
        Span(span.tokens[:rows], span.start, span.blocks, span.logits - tail_logits),
        Span(span.tokens[rows:], span.start + rows, span.blocks, tail_logits),
    )


class Inputs:
    """The integers of one pass, at addresses that never change."""

    buckets: tuple[int, ...] = ()
    """The numbers of rows that small passes are padded to. Here there are none."""

    def __init__(self, max_rows: int, max_model_len: int, block_size: int) -> None:
        self._block_size = block_size
        self._max_model_len = max_model_len
        self._columns = np.zeros((4, max_rows), np.int32)
        self._tokens, self._positions, self._sequences, self._wanted = self._columns
        self._tables = np.zeros((max_rows, -(-max_model_len // block_size)), np.int32)
        self._counting = np.arange(max(max_rows, max_model_len), dtype=np.int32)

    def stage(self, spans: Sequence[Span]) -> tuple[int, int]:
        """Fill the buffers. Returns the number of rows, and of those that want logits."""
        row = wanted = 0
        for sequence, (tokens, start, blocks, logits) in enumerate(spans):
            count = len(tokens)
            end = row + count
            used = -(-(start + count) // self._block_size)
            # Kernels trust these indices, and numpy would stretch a single value over a longer slice.
            if len(blocks) < used or start + count > self._max_model_len or logits > count:
                raise ValueError(f"{count} tokens at {start}, {logits} with logits, overrun their span or its blocks.")
            self._tokens[row:end] = tokens
            self._positions[row:end] = self._counting[start : start + count]
            self._sequences[row:end] = sequence
            self._wanted[wanted : wanted + logits] = self._counting[end - logits : end]
            self._tables[sequence, :used] = blocks[:used]
            row, wanted = end, wanted + logits
        return row, wanted

    def bucket(self, rows: int) -> int | None:
        """How many rows `stage` has prepared for a pass of `rows`, if it has padded them."""
        return next((size for size in self.buckets if size >= rows), None)

    def views(self, rows: int, wanted: int) -> tuple[Tensor, Rows, Tensor]:
        """The tokens, where they stand, and the index of each row that wants logits."""
        (tokens, positions, sequences, index), tables = self._buffers()
        return tokens[:rows], Rows(positions[:rows], sequences[:rows], tables), index[:wanted]

    def _buffers(self) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(self._columns), torch.from_numpy(self._tables)
