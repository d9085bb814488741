"""Where has this run of tokens occurred before? The cost of a question hardly grows with the text."""

from array import array
from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MOST_MATCHES = 6
_WORTH_SORTING = 256  # tokens: a first text this long is indexed all at once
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


class _Chains:
    """For n-grams of one size: the latest position that follows each, and by position the link before it.

    Successive occurrences with the same next token share one link and count in it, so a short chain still shows
    frequency. Position 0 follows nothing, and ends a chain.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.earlier, self.counts = array("i"), array("i")
        self._latest: dict[int, int] = {}
        # What `load` read, sorted: each n-gram's hash, with its position in place of the lowest bits.
        self._loaded, self._position_mask = array("q"), 0

    def latest(self, key: int) -> int:
        if position := self._latest.get(key):
            return position
        mask = self._position_mask
        after = bisect(self._loaded, key | mask)
        return self._loaded[after - 1] & mask if after and self._loaded[after - 1] >= key & ~mask else 0

    def extend(self, tokens: list[int]) -> None:
        size, earlier, counts = self.size, self.earlier, self.counts
        for position in range(len(earlier), len(tokens)):
            last = 0
            if position >= size:
                key = hash(tuple(tokens[position - size : position]))
                last, self._latest[key] = self.latest(key), position
            repeats = last and tokens[last] == tokens[position]
            earlier.append(earlier[last] if repeats else last)
            counts.append(counts[last] + 1 if repeats else 1)

    def load(self, tokens: list[int]) -> None:
        """What `extend` would make of empty chains, in a fraction of its time and memory."""
        size, end = self.size, len(tokens)
        if end <= size:
            return
        ngrams = zip(*(tokens[size - back : end - back] for back in range(size, 0, -1)), strict=True)
        mask = self._position_mask = (1 << end.bit_length()) - 1
        entries = np.sort(np.fromiter(map(hash, ngrams), np.int64, end - size) & ~mask | np.arange(size, end))
        keys, positions, ranks = entries & ~mask, entries & mask, np.arange(len(entries))
        following = np.array(tokens)[positions]
        recurs = (keys == np.roll(keys, 1)) & (ranks > 0)
        link_starts = np.maximum.accumulate(np.where(recurs & (following == np.roll(following, 1)), 0, ranks))
        earlier, counts = np.zeros(end, np.intc), np.ones(end, np.intc)
        earlier[positions] = np.where(recurs[link_starts], positions[link_starts - 1], 0)
        counts[positions] = ranks - link_starts + 1
        self._loaded.frombytes(entries.tobytes())
        self.earlier.frombytes(earlier.tobytes())
        self.counts.frombytes(counts.tobytes())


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

    def update(self) -> None:
        """Index the tokens that were appended."""
        if self._indexed == len(self.tokens):
            return
        add = _Chains.load if self._indexed == 0 and len(self.tokens) >= _WORTH_SORTING else _Chains.extend
        for chains in self._levels:
            add(chains, self.tokens)
        self._indexed = len(self.tokens)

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
