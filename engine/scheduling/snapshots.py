"""The prefix cache's snapshots of recurrent state. A hit on such a model reaches back only to the last of them."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from engine.scheduling.entry import Entry

_HEADER_TOKENS = 8  # a template may end a prompt with a few tokens, such as `<think>`, that the next turn's lacks
_INTERVALS = 4
_SHORTEST_INTERVAL = 1024  # tokens


class Snapshots:
    """A snapshot is known by the key of the block at whose end it was taken. The one unused for longest goes first."""

    def __init__(self, count: int, block_size: int) -> None:
        self._block_size = block_size
        self._empty = list(reversed(range(count)))
        self._cached: OrderedDict[bytes, int] = OrderedDict()
        self._readers: Counter[int] = Counter()

    def reach(self, keys: Sequence[bytes], blocks: int) -> int:
        """How many of these first blocks end in a snapshot."""
        return next((count for count in range(blocks, 0, -1) if keys[count - 1] in self._cached), 0)

    def place(self, entry: Entry, matched: int) -> None:
        """For a request that has just got its blocks, of which another prompt has the first `matched` too."""
        if cached := entry.published:
            self._cached.move_to_end(key := entry.keys[cached - 1])
            entry.snapshot, entry.snapshot_tokens = self._cached[key], cached * self._block_size
            self._readers[entry.snapshot] += 1
        for blocks in self._worth_taking(len(entry.tokens), matched):
            if blocks > cached and entry.keys[blocks - 1] not in self._cached and (slot := self._take()) is not None:
                entry.new_snapshots.append((blocks * self._block_size, slot))
        entry.new_snapshots.sort()

    def publish(self, entry: Entry) -> None:
        """After each of its results."""
        if entry.computed > entry.snapshot_tokens:  # it may have sat out its first steps
            self._stop_reading(entry)
        while entry.new_snapshots and entry.new_snapshots[0][0] <= entry.computed:
            tokens, slot = entry.new_snapshots.pop(0)
            if self._cached.setdefault(entry.keys[tokens // self._block_size - 1], slot) != slot:
                self._empty.append(slot)

    def release(self, entry: Entry) -> None:
        self._stop_reading(entry)
        self._empty += [slot for _, slot in entry.new_snapshots]
        entry.new_snapshots = []

    def _worth_taking(self, tokens: int, matched: int) -> list[int]:
        """In blocks, the most useful first: for the next turn, for other choices, where prompts part, at intervals."""
        size = self._block_size
        last = (tokens - 1) // size
        interval = -(-max(tokens // _INTERVALS, _SHORTEST_INTERVAL) // size)
        wanted = (tokens - _HEADER_TOKENS) // size, last, matched, *range(interval, last - interval // 2, interval)
        return list(dict.fromkeys(wanted))

    def _take(self) -> int | None:
        if self._empty:
            return self._empty.pop()
        key = next((key for key, slot in self._cached.items() if not self._readers[slot]), None)
        return None if key is None else self._cached.pop(key)

    def _stop_reading(self, entry: Entry) -> None:
        if entry.snapshot is not None:
            self._readers[entry.snapshot] -= 1
            entry.snapshot = None
