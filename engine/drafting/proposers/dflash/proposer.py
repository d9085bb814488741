"""Drafts from a DFlash head, which fills its KV with every pass of the target.

A position's KV depends on no later token, so the blocks that the prefix cache shares are right for every request.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from engine.drafting.interface import Computed, Context, Guess, Path, Question, Reading
from engine.drafting.proposers.block import Block, block_rows
from engine.drafting.proposers.dflash.head import Anchor, DFlashHead
from engine.model.decoder import Decoder, Span
from forerun_kernels.sampling import Draw


class DFlashProposer:
    reading = Reading.BLOCK

    def __init__(self, head: DFlashHead, target: Decoder, max_len: int) -> None:
        self._head = head
        self._target = target
        self._max_len = max_len
        # Both are weak, since a request's last pass is observed after it has left.
        self._filled: WeakKeyDictionary[Context, int] = WeakKeyDictionary()  # positions
        self._blocks: WeakKeyDictionary[Context, Block] = WeakKeyDictionary()

    def backlog(self, context: Context) -> int | None:
        if self._filled.get(context) != len(context.tokens) - 1 or len(context.tokens) >= self._max_len:
            return None
        return 0 if context in self._blocks else 1

    def catch_up(self, context: Context, count: int) -> None:
        pass  # its backlog is never more than the last token

    def unread(self, context: Context, path: Path) -> int | None:
        """A whole block counts as one row: none can be had in part, and so the fitted cost of a row is a block's."""
        return self.backlog(context) if len(path) < self._head.depth else None

    def guess(self, questions: Sequence[Question]) -> list[Sequence[Guess]]:
        roots = [each for each in questions if not each.path and self.backlog(each.context)]
        size, depth = self._head.most_anchors, self._head.depth
        if draws := [self._draft(roots[first : first + size]) for first in range(0, len(roots), size)]:
            self._target.kernels.platform.synchronize()
            sampled = [each for draw in draws for each in draw.read()]
            for index, root in enumerate(roots):
                self._blocks[root.context] = Block(sampled[index * depth : (index + 1) * depth])
        return [
            block.guesses(path, row) if (block := self._blocks.get(context)) else ()
            for context, path, row, _ in questions
        ]

    def observe(self, computed: Sequence[Computed]) -> None:
        spans: list[Span] = []
        sources: list[int] = []
        for context, start, rows in computed:
            self.forget(context)
            if (end := min(start + len(rows), self._max_len)) > start:
                spans.append(Span(context.tokens[start:end], start, context.blocks, 0))
                sources += rows[: end - start]
        self._head.fill(spans, self._target.tapped, sources)
        self._filled.update((context, start + len(rows)) for context, start, rows in computed)

    def forget(self, context: Context) -> None:
        self._filled.pop(context, None)
        self._blocks.pop(context, None)

    def blocks_reused(self, blocks: Sequence[int]) -> None:
        pass

    def _draft(self, roots: Sequence[Question]) -> Draw:
        contexts, depth = [root.context for root in roots], self._head.depth
        logits = self._head.logits([Anchor(each.tokens[-1], len(each.tokens) - 1, each.blocks) for each in contexts])
        return self._target.kernels.draw(logits, [row for root in roots for row in block_rows(root.row, depth)])
