"""Where has this run of tokens occurred before? The cost of a question hardly grows with the text."""

import sys
from array import array
from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MOST_MATCHES = 6
_WORTH_SORTING = 256  # tokens: fewer are indexed one by one
_POSITION_MASK = (1 << 28) - 1
_DISTINCTIVE = 16  # tokens: longer n-grams would cost as much again to index, and tell few more places apart


class Match(NamedTuple):
    """The `length` tokens before `source[position]` equal the end of what was looked up."""

    source: Sequence[int]
    position: int
    length: int
    weight: int = 1  # occurrences that it stands for, which share the next token but maybe no later one


def match_at(source: Sequence[int], position: int, tail: Sequence[int], weight: int = 1) -> Match:
    """A position before the source matches nothing."""
    start = position - len(tail)
    if start >= 0 and source[start:position] == tail:
        return Match(source, position, len(tail), weight)
    length = 0
    for token in reversed(tail):
        if length >= position or source[position - length - 1] != token:
            break
        length += 1
    return Match(source, position, length, weight)


class _Chains:
    """For n-grams of one size: the latest position that follows each, and by position the link before it.

    Successive occurrences with the same next token share one link and count in it, so a short chain still shows
    frequency. Position 0 follows nothing, and ends a chain.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.earlier, self.counts = array("i"), array("i")
        self._latest: dict[int, int] = {}
        # What `_load` read, sorted: each n-gram's hash, with its position in place of the lowest bits.
        self._loaded = array("q")
        self._loaded_tokens = array("i")

    def latest(self, key: int) -> int:
        if position := self._latest.get(key):
            return position
        after = bisect(self._loaded, key | _POSITION_MASK)
        return (
            self._loaded[after - 1] & _POSITION_MASK
            if after and self._loaded[after - 1] >= key & ~_POSITION_MASK
            else 0
        )

    def add(self, tokens: list[int], end: int) -> None:
        if not self._latest and end - max(len(self.earlier), self.size) >= _WORTH_SORTING:
            self._load(tokens, end)
        else:
            self._extend(tokens, end)

    def _extend(self, tokens: list[int], end: int) -> None:
        size, earlier, counts = self.size, self.earlier, self.counts
        for position in range(len(earlier), end):
            last = 0
            if position >= size:
                key = hash(tuple(tokens[position - size : position]))
                last, self._latest[key] = self.latest(key), position
            repeats = last and tokens[last] == tokens[position]
            earlier.append(earlier[last] if repeats else last)
            counts.append(counts[last] + 1 if repeats else 1)

    def _load(self, tokens: list[int], end: int) -> None:
        """What `_extend` would do, in a fraction of its time and memory. It cannot follow links that `_extend` made."""
        size, start = self.size, max(len(self.earlier), self.size)
        self._loaded_tokens.fromlist(tokens[len(self._loaded_tokens) : end])
        self.earlier.extend(array("i", [0]) * (end - len(self.earlier)))
        self.counts.extend(array("i", [1]) * (end - len(self.counts)))
        text, earlier, counts, loaded = map(np.asarray, (self._loaded_tokens, self.earlier, self.counts, self._loaded))

        ngrams = zip(*(tokens[start - back : end - back] for back in range(size, 0, -1)), strict=True)
        entries = np.sort(np.fromiter(map(hash, ngrams), np.int64) & ~_POSITION_MASK | np.arange(start, end))
        numbers, positions = np.arange(len(entries)), entries & _POSITION_MASK
        places = np.searchsorted(loaded, entries) + numbers
        merged = np.insert(loaded, places - numbers, entries)
        before = merged[places - 1]
        last = np.where((places > 0) & (before >= entries & ~_POSITION_MASK), before & _POSITION_MASK, 0)
        repeats = (last > 0) & (text[last] == text[positions])
        # Each entry's link begins at the first of a run of repeats, or goes on from the text that was loaded before.
        first = np.maximum.accumulate(np.where(repeats & (last >= start), 0, numbers))
        earlier[positions] = np.where(repeats, earlier[last], last)[first]
        counts[positions] = np.where(repeats, counts[last], 0)[first] + numbers - first + 1
        self._loaded = array("q", merged.tobytes())


class NgramIndex:
    """Hash chains over a list that its owner only appends to, for n-grams of a few lengths.

    A few lengths are enough, since a match's true length is measured on the tokens themselves.
    """

    def __init__(self, tokens: list[int], shortest: int, longest: int) -> None:
        self.tokens = tokens
        most = max(shortest, min(longest, _DISTINCTIVE))
        sizes = [shortest * factor for factor in (16, 4, 2, 1) if shortest * factor <= most]
        self._levels = [_Chains(size) for size in sizes]
        self._indexed = 0

    def update(self, most: int = sys.maxsize) -> None:
        """Index up to `most` of the tokens that were appended."""
        end = min(len(self.tokens), self._indexed + most)
        if end > self._indexed:
            for chains in self._levels:
                chains.add(self.tokens, end)
        self._indexed = end

    def find(self, tail: list[int]) -> list[Match]:
        """The latest places that `tail` ends in, by the longest of the indexed sizes that has any."""
        for chains in self._levels:
            size = chains.size
            position = chains.latest(hash(tuple(tail[-size:]))) if size <= len(tail) else 0
            matches: list[Match] = []
            while position and len(matches) < _MOST_MATCHES:
                matches.append(match_at(self.tokens, position, tail, chains.counts[position]))
                position = chains.earlier[position]
            if matches := [match for match in matches if match.length >= size]:
                return matches
        return []
