"""A batch's spans, cut into passes and staged where the kernels read them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.model.paths import trace_paths
from forerun_kernels.host import HostPlatform
from forerun_kernels.protocol import MAX_DETOUR, Rows, Runs

PASS_ROWS = HostPlatform.pass_rows  # which every platform allows
KEPT_ROWS = 256  # of drafts in a step, whose inputs a recurrent model keeps
NO_SLOT = -1
_LEFT_OUT = -1


class StateUse(NamedTuple):
    """What a span does with a recurrent model's states."""

    source: int = NO_SLOT  # the slot of the state before its first row, unless that is the sequence's first
    # A number of tokens and the slot for the state after them, in order, and at most two for one number. A span that
    # is longer than a pass has one for its end.
    saves: tuple[tuple[int, int], ...] = ()
    kept_at: int | None = None  # where the rows after the last save are kept for a `Replay`


class Span(NamedTuple):
    """Tokens in consecutive slots of one sequence's block table, the first in slot `start`.

    A token's position is its parent's plus one, and it sees only its ancestors. In a chain, slots are positions.
    """

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int] | NDArray[np.int32]  # the sequence's block table, which covers these tokens
    logits: int  # how many of the last tokens want logits
    state: StateUse | None = None
    # The parent's slot for each of the last slots up to the span's end, which may reach back into earlier passes. Every
    # slot before those follows its parent. A recurrent model's tree lies within the span, after its last save.
    parents: Sequence[int] = ()


class Move(NamedTuple):
    """The KV in `slots[i]` goes to slot `start + i`. The slots rise, from `start` or later."""

    blocks: Sequence[int] | NDArray[np.int32]
    start: int
    slots: Sequence[int]


class Replay(NamedTuple):
    """Advances the state in a slot over rows that the last `forward` kept."""

    rows: Sequence[int]  # rising, and of one span
    slot: int


class Batch(NamedTuple):
    """A pass's rows, as the kernels take them."""

    tokens: Tensor
    rows: Rows
    runs: Runs
    kept: Tensor  # for each row, its place among those that are kept, or -1


def cut_into_passes(spans: Sequence[Span], max_rows: int) -> Iterator[list[Span]]:
    """The same rows in the same order, at most `max_rows` at a time, with no empty span."""
    current: list[Span] = []
    free_rows = max_rows
    for span in spans:
        if span.state and free_rows < len(span.tokens) <= max_rows:  # within a draft there is no state to go on from
            yield current
            current, free_rows = [], max_rows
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
    tail_logits, cut = min(span.logits, len(span.tokens) - rows), span.start + rows
    head = tail = span.state
    if span.state and span.state.saves:
        source, saves, _ = span.state
        carrier = saves[-1][1]
        head = StateUse(source, (*(save for save in saves if save[0] <= cut), (cut, carrier)))
        tail = StateUse(carrier, tuple(save for save in saves if save[0] > cut))
    head_parents = span.parents[: max(0, len(span.parents) - (len(span.tokens) - rows))]
    return (
        Span(span.tokens[:rows], span.start, span.blocks, span.logits - tail_logits, head, head_parents),
        Span(span.tokens[rows:], cut, span.blocks, tail_logits, tail, span.parents),
    )


class Inputs:
    """The integers of one pass, at addresses that never change."""

    buckets: tuple[int, ...] = ()
    """The numbers of rows that small passes are padded to. Here there are none."""

    def __init__(self, max_rows: int, max_model_len: int, block_size: int, recurrent: bool = False) -> None:
        self._block_size = block_size
        self._max_model_len = max_model_len
        self._recurrent = recurrent
        self._columns = np.zeros((11, max_rows), np.int32)
        _, self._positions, _, self._wanted, self._kept = self._columns[:5]  # the others are tokens and sequences
        self._runs, self._saves = self._columns[5:8].reshape(-1, 3), self._columns[8:10].reshape(-1, 2)
        self._skips = self._columns[10]
        self._detours = np.zeros((max_rows, 1 + MAX_DETOUR), np.int32)
        self._detoured = 0  # every row from this one on has no detour
        self._tables = np.zeros((max_rows, -(-max_model_len // block_size)), np.int32)

    def stage(self, spans: Sequence[Span], drawn: Tensor | None = None) -> tuple[int, int]:
        """Fill the buffers. Returns the number of rows, and of those that want logits.

        drawn: [rows] on the device, of any type: the tokens, where the spans' own only hold their places.
        """
        if self._detoured:
            self._detours[: self._detoured, 0] = 0
            self._detoured = 0
        all_tokens: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        wanted: list[int] = []
        trees, tables, size = [], self._tables, self._block_size
        for sequence, (tokens, start, blocks, logits, _, parents) in enumerate(spans):
            count = len(tokens)
            used = -(-(start + count) // size)
            # Kernels trust these indices, and numpy would stretch a single value over a longer slice.
            if len(blocks) < used or start + count > self._max_model_len or logits > count:
                raise ValueError(f"{count} tokens at {start}, {logits} with logits, overrun their span or its blocks.")
            all_tokens.extend(tokens)
            positions += range(start, start + count)
            sequences += [sequence] * count
            end = len(positions)
            wanted += range(end - logits, end)
            tables[sequence, :used] = blocks[:used]
            if len(parents):
                trees.append((parents, start + count, min(count, len(parents)), end))
        self._columns[:3, : len(positions)] = all_tokens, positions, sequences
        self._wanted[: len(wanted)] = wanted
        for tree in trees:
            self._stage_paths(*tree)
        if self._recurrent:
            self._stage_states(spans)
        if drawn is not None:
            self._buffers()[0][0, : len(drawn)] = drawn
        return len(positions), len(wanted)

    def stage_replays(self, replays: Sequence[Replay]) -> None:
        self._clear_states()
        for run, (rows, slot) in enumerate(replay for replay in replays if len(replay.rows)):
            first, last = rows[0], rows[-1]
            skips = [row - before - 1 for before, row in pairwise([first - 1, *rows])]
            if min(skips) < 0 or first < 0 or last >= KEPT_ROWS:
                raise ValueError(f"The rows {list(rows)} do not rise among the {KEPT_ROWS} that are kept.")
            self._runs[run] = first, last + 1 - first, slot
            self._saves[last, 0] = slot
            self._skips[first:last] = _LEFT_OUT
            self._skips[list(rows)] = skips

    def bucket(self, rows: int) -> int | None:
        """How many rows `stage` has prepared for a pass of `rows`, if it has padded them."""
        return next((size for size in self.buckets if size >= rows), None)

    def views(self, rows: int, wanted: int) -> tuple[Batch, Tensor]:
        """The rows, and the index of each that wants logits."""
        columns, tables, detours = self._buffers()
        tokens, positions, sequences, _, kept = columns[:5, :rows]
        runs = Runs(columns[5:8].view(-1, 3)[:rows], columns[8:10].view(-1, 2)[:rows], columns[10, :rows])
        return Batch(tokens, Rows(positions, sequences, tables, detours[:rows]), runs, kept), columns[3, :wanted]

    def _stage_paths(self, parents: Sequence[int], end_slot: int, nodes: int, end: int) -> None:
        """For the `nodes` rows before the row `end`."""
        positions, detours = trace_paths(parents, end_slot)
        first = len(parents) - nodes
        self._positions[end - nodes : end] = positions[first:]
        for row, detour in enumerate(detours[first:], end - nodes):
            if detour:
                self._detours[row, : 1 + len(detour)] = len(detour), *detour
                self._detoured = end

    def _stage_states(self, spans: Sequence[Span]) -> None:
        self._clear_states()
        row = 0
        for run, span in enumerate(spans):
            source, saves, kept_at = span.state or StateUse()
            count, offset = len(span.tokens), row - span.start
            if (source == NO_SLOT) != (span.start == 0) or not all(0 < n - span.start <= count for n, _ in saves):
                raise ValueError(f"{count} tokens at {span.start} cannot use the states {span.state}.")
            self._runs[run] = row, count, source
            row += count
            for tokens, slot in saves:
                slots = self._saves[offset + tokens - 1]
                slots[int(slots[0] != NO_SLOT)] = slot
            if len(span.parents):
                self._stage_skips(span, saves[-1][0] if saves else span.start, offset)
            if kept_at is not None:
                first = offset + saves[-1][0]
                self._kept[first:row] = range(kept_at, kept_at + row - first)

    def _stage_skips(self, span: Span, saved: int, offset: int) -> None:
        """A slot's row is `offset` further on. No state is at hand from before the first `saved` tokens."""
        for slot, parent in enumerate(span.parents, span.start + len(span.tokens) - len(span.parents)):
            if parent != slot - 1:
                if parent < saved - 1:
                    raise ValueError(f"Slot {slot} branches off at {parent}, before the state after {saved} tokens.")
                self._skips[offset + slot] = slot - 1 - parent

    def _clear_states(self) -> None:
        self._runs[:], self._saves[:], self._kept[:], self._skips[:] = 0, NO_SLOT, -1, 0

    def _buffers(self) -> tuple[Tensor, Tensor, Tensor]:
        return torch.from_numpy(self._columns), torch.from_numpy(self._tables), torch.from_numpy(self._detours)
