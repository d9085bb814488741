"""Drafts of what the target ranked highest, in any earlier row, after the same last few tokens.

The idea is Token Recycling's (arXiv 2408.08696). Rejected rows teach it too, so a step teaches it many contexts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from weakref import WeakKeyDictionary

import numpy as np

from engine.drafting.acceptance import grade
from engine.drafting.interface import RANKED_TOKENS, Context, Guess, Guesser, Path, Ranking
from engine.drafting.proposers.ranking import chances, scores
from engine.drafting.proposers.successors import Successors
from engine.plan import Plan
from engine.vocabulary import Vocabulary

# By the number of last tokens, from none: a context's weight beside the others, and how fast it forgets.
_WEIGHTS = (0.1, 1.0, 3.0, 8.0)
_LEAST_RATES = (0.02, 0.08, 0.15, 0.25)
_UNSEEN = 0.5  # the weight of tokens that no context knows
_NOISE_TRUST = 0.6
_MOST_GUESSES = 12
_LEAST_CHANCE = 0.005
_LEAST_CHANCE_UNPRICED = 0.5  # in a chain of fixed length, where nothing else keeps a long shot from taking a row


class RecyclingProposer:
    def __init__(self, least_chance: float = _LEAST_CHANCE, contexts: int = 1 << 17) -> None:
        self._least_chance = least_chance
        self._successors = Successors(_LEAST_RATES, contexts)
        self._salts: WeakKeyDictionary[Context, int] = WeakKeyDictionary()

    def begin(self, context: Context) -> Guesser:
        digest = sha256(context.request.cache_salt.encode(errors="surrogatepass")).digest()
        self._salts[context] = int.from_bytes(digest[:8], "little")
        return _Recycling(self, context)

    def end(self, context: Context) -> None:
        pass

    def learn(self, rankings: Sequence[Ranking]) -> None:
        rankings = [ranking for ranking in rankings if len(ranking.top) >= RANKED_TOKENS]  # or the row was not finite
        if rankings:
            keys = np.array([self._keys(context, path) for context, path, _ in rankings])
            top = np.array([value for ranking in rankings for pair in ranking.top[:RANKED_TOKENS] for value in pair])
            top = top.reshape(-1, RANKED_TOKENS, 2)
            self._successors.update(keys, top[..., 0].astype(np.int32), np.exp(top[..., 1], dtype=np.float32))

    def guess(self, context: Context) -> Sequence[Guess]:
        mixed: dict[int, float] = {}
        total, longest = _UNSEEN, 0
        for order, key in enumerate(self._keys(context, context.draft)):
            if found := self._successors.find(order, key):
                count, successors = found
                weight = _WEIGHTS[order] * (count + 0.5) / (count + 2)
                for token, probability in successors:
                    mixed[token] = mixed.get(token, 0.0) + weight * probability
                total, longest = total + weight, order
        least = _LEAST_CHANCE * total / 2
        known = [(token, math.log(weight / total)) for token, weight in mixed.items() if weight > least]
        row = context.sample_row()
        rest = 1 - sum(math.exp(logprob) for _, logprob in known)
        kind = longest, row.rule.temperature > 0, row.mask is None
        return [
            Guess(token, (grade(chance), kind), chance)
            for token, chance in chances(row, scores(row, known, _NOISE_TRUST), rest)[:_MOST_GUESSES]
            if chance >= self._least_chance
        ]

    def _keys(self, context: Context, path: Path) -> tuple[int, ...]:
        """One for each number of last tokens. A salt is part of each, so that no salt reads what another taught."""
        salt = self._salts[context]
        *_, third, second, last = 0, 0, *context.tokens[-3:], *path[-3:]
        return hash((salt,)), hash((salt, last)), hash((salt, second, last)), hash((salt, third, second, last))


@dataclass(frozen=True)
class _Recycling:
    proposer: RecyclingProposer
    context: Context

    def guess(self) -> Sequence[Guess]:
        return self.proposer.guess(self.context)


def create(plan: Plan, vocabulary: Vocabulary) -> RecyclingProposer:
    config = plan.config.speculative_config
    return RecyclingProposer(_LEAST_CHANCE if config.adaptive or config.branches else _LEAST_CHANCE_UNPRICED)
