"""Merges the proposers' guesses at one node into offers, each with its chance of acceptance."""

from collections.abc import Hashable, Sequence
from operator import itemgetter
from typing import NamedTuple

from engine.drafting.acceptance import Acceptance, grade
from engine.drafting.interface import Guess
from engine.protocol import ProposerName

_LEAST_DOUBT = 0.002  # the chance that all of a proposer's guesses are wrong
_CLEARLY_SURER = 1.25  # a later proposer takes the credit for a token only with this many times the chance

Guesses = tuple[ProposerName, Sequence[Guess]]


class Offer(NamedTuple):
    chance: float  # of acceptance, if the draft before it is accepted
    token: int
    proposer: ProposerName
    label: Hashable = None  # of the correction that a merged chance had
    prior: float = 0.0


def merge(guessed: Sequence[Guesses], acceptance: Acceptance, least: float) -> list[Offer]:
    """The likeliest first. Guesses whose prior is below `least` are not worth weighing.

    Odds add up, so agreement raises a token's chance and a rival lowers it. Proposers are not independent, though,
    so the result is corrected once more, by who backs the token and who spoke.
    """
    backing: dict[int, tuple[float, tuple[ProposerName, ...], ProposerName, float]] = {}
    total = 1.0
    for name, guesses in guessed:
        chances = [acceptance.chance((name, label), prior) if prior >= least else prior for _, label, prior in guesses]
        doubt = 1 - sum(chances)
        doubt = min(1 - max(chances), _LEAST_DOUBT) if doubt <= 0 else doubt
        total += sum(chances) / doubt
        for (token, _, prior), chance in zip(guesses, chances, strict=True):
            if token in backing:
                odds, backers, credited, best = backing[token]
                if chance > _CLEARLY_SURER * best:
                    credited, best = name, chance
                backing[token] = odds + chance / doubt, (*backers, name), credited, best
            elif prior >= least:
                backing[token] = chance / doubt, (name,), name, chance
    offers = []
    for token, (odds, backers, credited, _) in backing.items():
        prior = odds / total
        if len(guessed) == 1:
            offers.append(Offer(prior, token, credited))
        elif prior >= least:
            label = backers, guessed[-1][0], grade(prior)
            offers.append(Offer(acceptance.chance(label, prior), token, credited, label, prior))
    offers.sort(key=itemgetter(0), reverse=True)
    return offers


def score(guessed: Sequence[Guesses], offers: Sequence[Offer], acceptance: Acceptance, committed: int) -> None:
    for name, guesses in guessed:
        for token, label, prior in guesses:
            acceptance.record((name, label), prior, token == committed)
    for offer in offers:
        if offer.label:
            acceptance.record(offer.label, offer.prior, offer.token == committed)
