"""Drafts from a head that reads the target's hidden states, and so fills its KV with every target pass.

The head's slot p holds the token at p + 1, and is filled only once that token is committed, before the scheduler
can share the block. The last slot of a shared block thus holds the next token of the request that computed it.
A request that goes on with another token reads that one slot stale, rather than spoil it for the others.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from engine.drafting.interface import Chain, Computed, Context, Guess, Path, Question, Reading
from engine.drafting.proposers.ranking import sample_guesses
from engine.drafting.proposers.slots import TreeSlots
from engine.model.decoder import Decoder, Span


class Head(Protocol):
    """Row p joins a state for position p with the token at p + 1, so spans carry each position's next token.

    A state comes from the target's hidden states or, past what the target has computed, is the head's own output.
    """

    def fill(self, spans: Sequence[Span], tapped: Tensor, sources: Sequence[int]) -> Tensor:
        """Store the spans' KV. Row i reads `tapped[sources[i]]`.

        Returns [sum of `Span.logits`, width]: the states that those rows read.
        """

    def advance(self, spans: Sequence[Span], states: Tensor, drawn: Tensor | None = None) -> Tensor:
        """From the rows' states [rows, width] to those for their children. `drawn` is as in `Inputs.stage`."""

    def logits(self, states: Tensor) -> Tensor:
        """[rows, the target's vocab], for what `advance` gave. Valid until the next call."""


@dataclass
class _Reading:
    """One request's, from a pass of the target to the next."""

    root_state: Tensor  # which the row of the last committed token reads
    known: int  # tokens, when that state was made
    slots: TreeSlots | None = None
    outputs: dict[Path, Tensor] = field(default_factory=dict)


class HeadProposer:
    reading = Reading.LEVEL

    def __init__(self, head: Head, target: Decoder, max_len: int) -> None:
        self._head = head
        self._target = target
        self._max_len = max_len
        # Weak, since a request's last pass is observed after it has left.
        self._readings: WeakKeyDictionary[Context, _Reading] = WeakKeyDictionary()

    def backlog(self, context: Context) -> int | None:
        reading = self._readings.get(context)
        if reading is None or not reading.known == len(context.tokens) < self._max_len:
            return None
        return 0 if reading.outputs else 1

    def catch_up(self, context: Context, count: int) -> None:
        pass  # its backlog is never more than the last token

    def unread(self, context: Context, path: Path) -> int | None:
        if (backlog := self.backlog(context)) is None or (missing := self._slots(context).missing(path)) is None:
            return None
        return backlog + missing

    def guess(self, questions: Sequence[Question]) -> list[Sequence[Guess]]:
        while self._advance(questions):
            pass
        states = [self._readings[context].outputs.get(path) for context, path, *_ in questions]
        rows = [question.row for question, state in zip(questions, states, strict=True) if state is not None]
        if not rows:
            return [()] * len(questions)
        logits = self._head.logits(torch.stack([state for state in states if state is not None]))
        answers = iter(sample_guesses(self._target.kernels, logits, rows))
        return [() if state is None else next(answers) for state in states]

    def chain(self, contexts: Sequence[Context]) -> Chain:
        states, drawn = torch.stack([self._readings[context].root_state for context in contexts]), None
        for level in itertools.count():
            spans = [Span(each.tokens[-1:], len(each.tokens) - 2 + level, each.blocks, 0) for each in contexts]
            states = self._head.advance(spans, states, drawn)
            drawn = yield self._head.logits(states)
            contexts, states = contexts[: len(drawn)], states[: len(drawn)]

    def chained(self, context: Context, path: Path) -> None:
        pass  # the target's next pass fills those slots afresh

    def observe(self, computed: Sequence[Computed]) -> None:
        filling: dict[Context, Span] = {}
        sources: list[int] = []
        for context, start, rows in computed:
            self.forget(context)
            if (end := min(start + len(rows), self._max_len)) > start:
                filling[context] = Span(context.tokens[start + 1 : end + 1], start, context.blocks, 1)
                sources += rows[: end - start]
        states = self._head.fill(list(filling.values()), self._target.tapped, sources)
        for (context, span), state in zip(filling.items(), states, strict=True):
            self._readings[context] = _Reading(state, span.start + len(span.tokens) + 1)

    def forget(self, context: Context) -> None:
        self._readings.pop(context, None)

    def blocks_reused(self, blocks: Sequence[int]) -> None:
        pass

    def _slots(self, context: Context) -> TreeSlots:
        """Made late, since the request's blocks are granted after `observe`."""
        reading = self._readings[context]
        if reading.slots is None:
            end = min(len(context.blocks) * self._target.cache.block_size, self._max_len)
            reading.slots = TreeSlots(reading.known - 2, end)
        return reading.slots

    def _advance(self, questions: Sequence[Question]) -> bool:
        """Read the first unread node on the way to each question. Returns whether there was any."""
        level: dict[Context, list[Path]] = {}
        for context, path, *_ in questions:
            outputs, slots = self._readings[context].outputs, self._slots(context)
            if path not in outputs and slots.missing(path) is not None:
                node = next(path[:depth] for depth in range(len(path) + 1) if path[:depth] not in outputs)
                if node not in level.get(context, ()) and slots.add(node):
                    level.setdefault(context, []).append(node)
        if not level:
            return False
        spans, states = [], []
        for context, nodes in level.items():
            reading, slots = self._readings[context], self._slots(context)
            tokens = [node[-1] if node else context.tokens[-1] for node in nodes]
            spans.append(Span(tokens, slots.slot(nodes[0]), context.blocks, 0, None, slots.span_parents()))
            states += [reading.outputs[node[:-1]] if node else reading.root_state for node in nodes]
        results = iter(self._head.advance(spans, torch.stack(states)))
        for context, nodes in level.items():
            self._readings[context].outputs.update(zip(nodes, results, strict=False))
        return True
