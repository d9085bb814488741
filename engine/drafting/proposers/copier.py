"""Guessing by copying: follow the places where the latest tokens occurred before, and let them vote."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.drafting.interface import Context, Guess, Path
from engine.drafting.proposers.index import Match, NgramIndex, match_at

BREAK = -1
"""Stands between two texts in one source."""

_FIRM = 4  # a match this long shows where the answer is copying from
_NEAR = 48  # an edit usually resumes within this many tokens of where the copy broke off
_NEAR_BONUS = 3  # tokens of match length that being there is worth
_MOST_GUESSES = 3


class Place(NamedTuple):
    """The answer's token at `at` was expected to be `source[position]`."""

    source: Sequence[int]
    position: int
    at: int


class _Trail(NamedTuple):
    """What a node leaves to its children."""

    matches: Sequence[Match]
    place: Place | None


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
        self._place = start  # the last that committed tokens back
        self._root = len(context.tokens)
        self._trails: dict[Path, _Trail] = {}

    def guess(self) -> Sequence[Guess]:
        path = self._context.draft
        if not path:
            self._restart()
        before = self._trails.get(path[:-1]) or _Trail((), self._place)
        matches = (path and self._advance(before.matches, path[-1])) or self._search(before.place)
        guesses, place = self._vote(matches, before.place) if matches else ((), before.place)
        self._trails[path] = _Trail(matches, place)
        return guesses

    def update_index(self) -> None:
        self._indexes()

    def _restart(self) -> None:
        tokens = self._context.tokens
        path: Path = ()
        for position in range(self._root, len(tokens)):
            if path not in self._trails:
                break
            self._place, path = self._trails[path].place, (*path, tokens[position])
        self._root = len(tokens)
        self._trails.clear()

    def _advance(self, matches: Sequence[Match], token: int) -> list[Match]:
        """Follow the matches that foresaw `token`. If one stood for several, they may part here: search again."""
        right = []
        for source, position, length, weight in matches:
            if source[position] != token:
                continue
            if weight > 1:
                return []
            if position + 1 < len(source):
                right.append(Match(source, position + 1, length + (length < self._longest)))
        return right

    def _search(self, place: Place | None) -> list[Match]:
        context = self._context
        tail = [*context.tokens[-self._longest :], *context.draft[-self._longest :]][-self._longest :]
        matches = [match for index in self._indexes() for match in index.find(tail)]
        if place:
            matches += [match for match in self._resume(place, tail) if not _among(match, matches)]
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

    def _vote(self, matches: Sequence[Match], place: Place | None) -> tuple[Sequence[Guess], Place | None]:
        """The guesses, and where the copy then stands."""
        context = self._context
        followed, left_at = (place.source, place.position) if place else (None, 0)
        votes: dict[int, int] = {}
        leaders: dict[int, tuple[int, Match, bool]] = {}
        for match in matches:
            token = match.source[match.position]
            near = match.source is followed and 0 <= match.position - left_at <= _NEAR
            strength = (match.length + 1 + _NEAR_BONUS * near) ** 3
            if token in votes:
                votes[token] += strength * match.weight
                if strength > leaders[token][0]:
                    leaders[token] = strength, match, near
            elif token != BREAK and context.allows(token):
                votes[token], leaders[token] = strength * match.weight, (strength, match, near)
        at, total, guesses = len(context.tokens) + len(context.draft), sum(votes.values()), []
        # A short match means much in an answer that has been copying, and little in free prose.
        copying = context.request.grammar is not None or (place is not None and at - place.at <= _NEAR)
        left = 1.0  # the chance that the guesses so far are wrong
        for rank, token in enumerate(sorted(votes, key=votes.__getitem__, reverse=True)[:_MOST_GUESSES]):
            _, (source, position, length, _), near = leaders[token]
            if not rank and length >= _FIRM:
                place = Place(source, position, at)
            contested = votes[token] < 0.8 * total
            grade = length if length < 4 else length.bit_length() + 1
            prior = left * (length + near + 0.2) / (length + near + 2.5) * (0.6 if contested else 1.0)
            prior *= 1.0 if copying or length >= _FIRM else 0.6
            guesses.append(Guess(token, (rank, grade, near, copying, contested, source is context.tokens), prior))
            left = (left - prior) / 2
        return guesses, place


def _among(match: Match, matches: list[Match]) -> bool:
    return any(other.source is match.source and other.position == match.position for other in matches)
