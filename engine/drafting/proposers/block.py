"""What a draft model has said of a request's next positions, as guesses for the nodes of its tree."""

import math
from collections.abc import Hashable, Sequence

from engine.drafting.acceptance import grade
from engine.drafting.interface import Guess, Path
from engine.drafting.proposers.ranking import MODEL_GUESSES, chances, model_guesses, scores
from forerun_kernels.sampling import NO_TOKEN, Sampled, SampleRow, mask_allows


def block_rows(root: SampleRow, depth: int) -> list[SampleRow]:
    """How to sample each position once for all its nodes. They share the noise, but only the root's mask is known."""
    rows = [root, *(SampleRow(root.rule, root.position + ahead) for ahead in range(1, depth))]
    return [row._replace(logprobs=MODEL_GUESSES) for row in rows]


class Block:
    def __init__(self, sampled: Sequence[Sampled]) -> None:
        """From the rows that `block_rows` gave."""
        self._sampled = sampled
        self._unmasked: dict[Hashable, Sequence[Guess]] = {}

    def guesses(self, path: Path, row: SampleRow) -> Sequence[Guess]:
        if (depth := len(path)) >= len(self._sampled):
            return ()
        # A position's guesses were made for no path but that of the favourites, or blind to all.
        place = depth, not path or path[-1] == self._sampled[depth - 1].token
        if row.mask is not None:
            return _labelled(_under_mask(row, self._sampled[depth]), place)
        if place not in self._unmasked:
            self._unmasked[place] = _labelled(model_guesses(row, self._sampled[depth]), place)
        return self._unmasked[place]


def _under_mask(row: SampleRow, sampled: Sampled) -> Sequence[Guess]:
    assert row.mask is not None
    if sampled.token == NO_TOKEN or mask_allows(row.mask, sampled.token):
        return model_guesses(row, sampled)
    rest = max(0.0, 1 - sum(math.exp(logprob) for _, logprob in sampled.top))
    return [Guess(token, grade(chance), chance) for token, chance in chances(row, scores(row, sampled.top), rest)]


def _labelled(guesses: Sequence[Guess], place: Hashable) -> Sequence[Guess]:
    return [Guess(token, (place, confidence), prior) for token, confidence, prior in guesses]
