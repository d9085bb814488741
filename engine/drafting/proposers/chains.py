"""Drafts of any depth for one wait: each token goes from the sampler to the next pass without leaving the device."""

from collections.abc import Sequence
from typing import Any

from engine.drafting.interface import Chaining, Computed, Context, DraftModel, Guess, Path, Question, Reading
from engine.drafting.proposers.block import Block, block_rows
from forerun_kernels.protocol import Kernels


def without_waits(model: DraftModel, kernels: Kernels[Any, Any]) -> DraftModel:
    return Chains(model, kernels) if kernels.platform.asynchronous and isinstance(model, Chaining) else model


class Chains:
    """Below the root the model samples blind to masks and to its own tokens' penalties. Other guesses stay leaves."""

    reading = Reading.CHAIN

    def __init__(self, model: Chaining, kernels: Kernels[Any, Any]) -> None:
        self._model = model
        self._kernels = kernels
        self._chains: dict[Context, tuple[Path, Block]] = {}

    def backlog(self, context: Context) -> int | None:
        return self._model.backlog(context)

    def catch_up(self, context: Context, count: int) -> None:
        self._model.catch_up(context, count)

    def unread(self, context: Context, path: Path) -> int | None:
        return self._model.unread(context, path)

    def guess(self, questions: Sequence[Question]) -> list[Sequence[Guess]]:
        if roots := [question for question in questions if not question.path]:
            self._draft(sorted(roots, key=lambda root: -root.depth))
        answers = []
        for context, path, row, _ in questions:
            read, block = self._chains[context]
            answers.append(block.guesses(path, row) if path == read[: len(path)] else ())
        return answers

    def observe(self, computed: Sequence[Computed]) -> None:
        self._chains.clear()
        self._model.observe(computed)

    def forget(self, context: Context) -> None:
        self._model.forget(context)

    def blocks_reused(self, blocks: Sequence[int]) -> None:
        self._model.blocks_reused(blocks)

    def _draft(self, roots: Sequence[Question]) -> None:
        """The deepest come first."""
        rows = [block_rows(root.row, root.depth) for root in roots]
        chain = self._model.chain([root.context for root in roots])
        draws = [self._kernels.draw(next(chain), [own[0] for own in rows])]
        for level in range(1, roots[0].depth):
            deeper = [own[level] for own in rows if level < len(own)]
            logits = chain.send(draws[-1].tokens[: len(deeper)].clamp(min=0))  # `NO_TOKEN` has no embedding
            draws.append(self._kernels.draw(logits, deeper))
        self._kernels.platform.synchronize()
        levels = [draw.read() for draw in draws]
        for index, root in enumerate(roots):
            sampled = [level[index] for level in levels[: root.depth]]
            read = tuple(max(each.token, 0) for each in sampled[:-1])
            self._model.chained(root.context, read)
            self._chains[root.context] = read, Block(sampled)
