"""Guessing by copying: follow the places where the latest tokens occurred before, and let them vote."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.drafting.interface import Context, Guess
from engine.drafting.proposers.index import Match, NgramIndex, match_at

BREAK = -1
"""Stands between two texts in one source."""

_FIRM = 4  # a match this long shows where the answer is copying from
_NEAR = 48  # an edit usually resumes within this many tokens of where the copy broke off
_NEAR_BONUS = 3  # tokens of match length that being there is worth


class Place(NamedTuple):
    """The answer's token at `at` was expected to be `source[position]`."""

    source: Sequence[int]
    position: int
    at: int


class Copier:
    def __init__(
        self,
        context: Context,
        indexes: Callable[[], Sequence[NgramIndex]],
        shortest: int,
        longest: int,
        start: Place | None = None,
    ) -> None:
        self._context = context
        self._indexes = indexes
        self._shortest = shortest
        self._longest = longest
        self._places = [start] if start else []  # the last one that committed tokens back, then the draft's
        self._matches: list[Match] = []

    def guess(self) -> Guess | None:
        context = self._context
        if context.draft:
            self._advance(context.draft[-1])
        else:
            self._matches = []
            self._places = [place for place in self._places if place.at < len(context.tokens)][-1:] or self._places[:1]
        if not self._matches:
            self._matches = self._search()
        return self._vote() if self._matches else None

    def _advance(self, token: int) -> None:
        """Follow the matches that foresaw `token`. If one stood for several, they may part here: search again."""
        right: list[Match] = []
        for match in self._matches:
            if match.source[match.position] != token:
                continue
            if match.weight > 1:
                right.clear()
                break
            match.position += 1
            match.length += match.length < self._longest
            if match.position < len(match.source):
                right.append(match)
        self._matches = right

    def _search(self) -> list[Match]:
        context = self._context
        tail = (context.tokens[-self._longest :] + context.draft[-self._longest :])[-self._longest :]
        matches = [match for index in self._indexes() for match in index.find(tail)]
        if self._places:
            matches += [match for match in self._resume(self._places[-1], tail) if not _among(match, matches)]
        return [match for match in matches if match.length >= self._shortest]

    def _resume(self, place: Place, tail: list[int]) -> list[Match]:
        """Where the copy would go on after a small edit, which the index may rank too low to return."""
        source = place.source
        nearby = source[place.position : min(place.position + _NEAR, len(source) - 1)]
        positions = {place.position + nearby.index(tail[-1]) + 1} if tail[-1] in nearby else set()
        replaced = len(self._context.tokens) + len(self._context.draft) - place.at
        if replaced <= 1 and place.position + replaced < len(source):
            positions.add(place.position + replaced)
        return [match_at(source, position, tail) for position in positions]

    def _vote(self) -> Guess | None:
        context = self._context
        place = self._places[-1] if self._places else None
        followed, left_at = (place.source, place.position) if place else (None, 0)
        votes: dict[int, int] = {}
        leaders: dict[int, tuple[int, Match, bool]] = {}
        for match in self._matches:
            token = match.source[match.position]
            near = match.source is followed and 0 <= match.position - left_at <= _NEAR
            strength = (match.length + 1 + _NEAR_BONUS * near) ** 3
            if token in votes:
                votes[token] += strength * match.weight
                if strength > leaders[token][0]:
                    leaders[token] = strength, match, near
            elif token != BREAK and context.allows(token):
                votes[token], leaders[token] = strength * match.weight, (strength, match, near)
        if not votes:
            return None
        token = max(votes, key=votes.__getitem__)
        _, leader, near = leaders[token]
        source, position, length = leader.source, leader.position, leader.length
        at = len(context.tokens) + len(context.draft)
        # A short match means much in an answer that has been copying, and little in free prose.
        copying = context.request.grammar is not None or (place is not None and at - place.at <= _NEAR)
        if length >= _FIRM:
            self._places.append(Place(source, position, at))
        contested = votes[token] < 0.8 * sum(votes.values())
        grade = length if length < 4 else length.bit_length() + 1
        prior = (length + near + 0.2) / (length + near + 2.5) * (0.6 if contested else 1.0)
        return Guess(token, (grade, near, copying, contested, source is context.tokens), prior)


def _among(match: Match, matches: list[Match]) -> bool:
    return any(other.source is match.source and other.position == match.position for other in matches)
