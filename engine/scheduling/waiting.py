"""The order in which waiting requests are admitted."""

from bisect import bisect_left, insort
from collections.abc import Callable
from itertools import groupby, islice, takewhile
from operator import attrgetter

from engine.scheduling.entry import Entry

WINDOW = 32  # requests compared for each admission, however many wait
PATIENCE = 8  # times that the first in line may be passed over


class WaitingQueue:
    """Quarantined requests first; then by priority, resumed before new, and by age.

    Near the front, among those that differ only in age, the longest cached prefix goes first.
    """

    def __init__(self, cached_blocks: Callable[[Entry], int]) -> None:
        self._cached_blocks = cached_blocks
        self._entries: list[Entry] = []

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def first(self) -> Entry:
        return self._entries[0]

    def add(self, entry: Entry) -> None:
        insort(self._entries, entry, key=attrgetter("precedence"))

    def remove(self, entry: Entry) -> None:
        del self._entries[bisect_left(self._entries, entry.precedence, key=attrgetter("precedence"))]

    def peek(self) -> Entry:
        first = self.first
        if first.quarantined or first.passed_over >= PATIENCE:
            return first
        peers = (entry for entry in self._entries[:WINDOW] if entry.precedence[:-1] == first.precedence[:-1])
        return max(peers, key=self._cached_blocks)

    def candidates(self) -> list[Entry]:
        """Of the first one's priority: the first few different prompts, and the shortest of all."""
        priority = self.first.request.priority
        peers = list(takewhile(lambda entry: entry.request.priority == priority, self._entries))
        prompts = (next(choices) for _, choices in groupby(peers, lambda entry: id(entry.request.prompt)))
        return [*islice(prompts, WINDOW), min(peers, key=lambda entry: len(entry.tokens))]

    def admit(self, entry: Entry) -> None:
        for earlier in self._entries:
            if earlier is entry:
                break
            earlier.passed_over += 1
        self.remove(entry)
