"""The blocks of the KV cache: who holds them, and which prefix each one caches."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence

_MANY = 32  # blocks taken at once
_RUN = 4  # of them between two gaps


class BlockPool:
    """Every block is held by requests, or free and *cached*, or free and *empty*.

    A cached block is known by a key that stands for all the tokens up to its end. Empty blocks are handed out
    first, the latest used first, so that memory is touched only when it must be; then the cached ones, oldest first.
    """

    def __init__(self, blocks: int) -> None:
        self.total = blocks
        self._holders = [0] * blocks
        self._empty = list(reversed(range(blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._prefix_hashes: dict[bytes, int] = {}
        self._changes: dict[int, bool] = {}

    @property
    def empty(self) -> int:
        return len(self._empty)

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._cached)

    def prefix_hashes(self) -> dict[int, bool]:
        """The changes that lead from an empty cache to this one."""
        return dict.fromkeys(self._prefix_hashes.values(), True)

    def drain_changes(self) -> dict[int, bool]:
        """The prefix hashes that came (True) or went since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def take(self, count: int) -> list[int]:
        """Private blocks, at most `free` of them.

        A long prompt leaves gaps for the streams beside it. Past its end, memory may be untouched in every layer, and
        the step that went there would take several steps' time.
        """
        self.keep_empty(count)
        spare = min(count // _RUN, len(self._empty) - count) if count >= _MANY else 0
        blocks = [self._empty.pop() for _ in range(count + spare)]
        gaps = slice(0, spare * (_RUN + 1), _RUN + 1)
        self._empty += reversed(blocks[gaps])
        del blocks[gaps]
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def keep_empty(self, count: int) -> None:
        """Evict until this many blocks are empty, or nothing is left to evict."""
        while len(self._empty) < count and self._cached:
            self._evict(next(iter(self._cached)))

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._cached.pop(block, None)

    def release(self, blocks: Sequence[int]) -> None:
        # Last first, so that a prefix outlives its continuations, which are useless without it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._key_of:
                self._cached[block] = None
            else:
                self._empty.append(block)

    def publish(self, key: bytes, block: int, prefix_hash: int | None = None) -> None:
        """Offer a held block that is full and will never be written again. It replaces a twin that nobody holds."""
        twin = self._block_of.get(key)
        if twin is not None:
            if self._holders[twin]:
                return
            self._evict(twin)
        self._block_of[key] = block
        self._key_of[block] = key
        if prefix_hash is not None:
            self._prefix_hashes[key] = prefix_hash
            self._flip(prefix_hash, True)

    def match(self, keys: Sequence[bytes], most: int) -> list[int]:
        """The blocks of the longest cached run of `keys[:most]`."""
        blocks = []
        for key in keys[:most]:
            block = self._block_of.get(key)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def estimate_match(self, keys: Sequence[bytes], most: int) -> int:
        """The length of `match` in logarithmic time. Too high where a continuation has outlived its prefix."""
        return bisect_left(keys, True, hi=most, key=lambda key: key not in self._block_of)

    def count_free(self, blocks: Sequence[int]) -> int:
        return sum(not self._holders[block] for block in blocks)

    def _evict(self, block: int) -> None:
        del self._cached[block]
        key = self._key_of.pop(block)
        del self._block_of[key]
        self._empty.append(block)
        if key in self._prefix_hashes:
            self._flip(self._prefix_hashes.pop(key), False)

    def _flip(self, prefix_hash: int, cached: bool) -> None:
        """Two changes cancel, so the record stays as small as the cache even if nobody drains it."""
        if self._changes.pop(prefix_hash, None) is None:
            self._changes[prefix_hash] = cached
