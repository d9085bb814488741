"""Where has this run of tokens occurred before? The cost of a question does not grow with the text."""

import sys
from array import array
from collections.abc import Sequence
from typing import NamedTuple

_MOST_MATCHES = 6
_DISTINCTIVE = 16  # tokens: longer n-grams would cost as much again to index, and tell few more places apart


class Match(NamedTuple):
    """The `length` tokens before `source[position]` equal the end of what was looked up."""

    source: Sequence[int]
    position: int
    length: int
    weight: int = 1  # occurrences that it stands for, which share the next token but maybe no later one


def match_at(source: Sequence[int], position: int, tail: Sequence[int], weight: int = 1) -> Match:
    most = min(position, len(tail))
    if source[position - most : position] == tail[len(tail) - most :]:
        return Match(source, position, most, weight)
    length = 0
    while length < most and source[position - length - 1] == tail[-length - 1]:
        length += 1
    return Match(source, position, length, weight)


class NgramIndex:
    """Hash chains over a list that its owner only appends to, for n-grams of a few lengths.

    A few lengths are enough, since a match's true length is measured on the tokens themselves. Successive
    occurrences with the same next token share one link and count in it, so a short chain still shows frequency.
    """

    def __init__(self, tokens: list[int], shortest: int, longest: int) -> None:
        self.tokens = tokens
        most = max(shortest, min(longest, _DISTINCTIVE))
        sizes = [shortest * factor for factor in (16, 4, 2, 1) if shortest * factor <= most]
        # For each size: the latest position that follows an n-gram; by position, the link before it and its count.
        self._levels = [(size, dict[int, int](), array("i"), array("i")) for size in sizes]
        self._indexed = 0

    def update(self, most: int = sys.maxsize) -> None:
        """Index up to `most` of the tokens that were appended."""
        tokens = self.tokens
        end = min(len(tokens), self._indexed + most)
        for size, latest, earlier, counts in self._levels:
            for position in range(self._indexed, end):
                last = 0
                if position >= size:
                    key = hash(tuple(tokens[position - size : position]))
                    last, latest[key] = latest.get(key, 0), position
                repeats = last and tokens[last] == tokens[position]
                earlier.append(earlier[last] if repeats else last)
                counts.append(counts[last] + 1 if repeats else 1)
        self._indexed = end

    def find(self, tail: list[int]) -> list[Match]:
        """The latest places that `tail` ends in, by the longest of the indexed sizes that has any."""
        for size, latest, earlier, counts in self._levels:
            position = latest.get(hash(tuple(tail[-size:])), 0) if size <= len(tail) else 0
            matches: list[Match] = []
            while position and len(matches) < _MOST_MATCHES:
                matches.append(match_at(self.tokens, position, tail, counts[position]))
                position = earlier[position]
            if matches := [match for match in matches if match.length >= size]:
                return matches
        return []
