"""One request's draft as it grows, and what its guesses teach once they are verified."""

import logging
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from engine.drafting.acceptance import Acceptance
from engine.drafting.interface import Context, Guess, Guesser
from engine.drafting.registry import MODEL_LABEL
from engine.protocol import ProposerName

logger = logging.getLogger("forerun")

_ANY_MODEL_GUESS = "model"
_MODEL_PRIOR = 0.7
_WEAK_HINT = 0.3


class Offer(NamedTuple):
    token: int
    proposer: ProposerName
    chance: float  # of acceptance, if the draft before it is accepted


class Draft:
    def __init__(
        self, context: Context, guessers: Sequence[tuple[ProposerName, Guesser]], acceptance: Acceptance
    ) -> None:
        self.context = context
        self._guessers = guessers
        self._acceptance = acceptance
        self.restart(0)

    def restart(self, limit: int) -> None:
        self.limit = limit
        self.drafted_by: list[ProposerName] = []
        self.reach = 1.0  # the chance that the whole draft so far is accepted
        self.offer: Offer | None = None  # the best guess at the next token
        self._guesses: list[tuple[int, Hashable, int]] = []  # offset, label and token, drafted or not

    @property
    def length(self) -> int:
        return len(self.drafted_by)

    @property
    def position(self) -> int:
        return len(self.context.tokens) + self.length

    @property
    def model_rate(self) -> float:
        """How often the draft model is right for this request."""
        return self._acceptance.chance(_ANY_MODEL_GUESS, _MODEL_PRIOR)

    def gather(self) -> None:
        """Set `offer` from the free proposers. When they agree, the first of them has the credit."""
        for name, guesser in self._guessers:
            try:
                guess = guesser.guess()
            except Exception:
                logger.exception("Drafting failed, so request %r goes on without %s.", self.context.request.id, name)
                self._guessers = [entry for entry in self._guessers if entry[1] is not guesser]
                continue
            if guess is None:
                continue
            offer = self._weigh(name, guess.confidence, guess)
            if self.offer and self.offer.token == offer.token:
                self.offer = self.offer._replace(chance=max(self.offer.chance, offer.chance))
            elif not self.offer or offer.chance > self.offer.chance:
                self.offer = offer

    def hear_model(self, guess: Guess) -> None:
        hint = self.offer
        agrees = hint.token == guess.token if hint and hint.chance > _WEAK_HINT else None
        offer = self._weigh(MODEL_LABEL, (guess.confidence, agrees), guess)
        self._guesses.append((self.length, _ANY_MODEL_GUESS, guess.token))
        if not hint or offer.chance > hint.chance:
            self.offer = offer

    def take(self, offer: Offer) -> None:
        if self.context.extend_draft(offer.token):
            self.drafted_by.append(offer.proposer)
            self.reach *= offer.chance
        else:
            self.limit = self.length
        self.offer = None

    def learn(self, committed: Sequence[int]) -> None:
        """Every guess at a committed position counts, so free proposers are measured even while unused."""
        for offset, label, token in self._guesses:
            if offset < len(committed):
                self._acceptance.record(label, token == committed[offset])

    def _weigh(self, proposer: ProposerName, confidence: Hashable, guess: Guess) -> Offer:
        label = proposer, confidence
        self._guesses.append((self.length, label, guess.token))
        return Offer(guess.token, proposer, self._acceptance.chance(label, guess.prior))
