"""Which blocks each running request holds: for its known tokens, and as lookahead."""

from collections.abc import Collection
from enum import Enum, auto

from engine.protocol import Capacity
from engine.scheduling.blocks import BlockPool
from engine.scheduling.entry import Entry
from engine.scheduling.prefixes import prefix_hash
from engine.scheduling.snapshots import Snapshots

# One block in this many caches nothing, whether speculation is on or off. Lookahead never evicts, so without
# such a reserve there would be none once the prefix cache had filled up.
RESERVE_SHARE = 16


class Supply(Enum):
    READY = auto()
    LENT = auto()  # there is enough once lookahead is taken back
    SHORT = auto()


class Tables:
    def __init__(self, capacity: Capacity, running: Collection[Entry]) -> None:
        self.pool = BlockPool(capacity.blocks)
        self._running = running
        self._block_size = capacity.block_size
        self._caching = capacity.prefix_caching
        self._snapshots = None
        if self._caching and capacity.snapshots is not None:
            self._snapshots = Snapshots(capacity.snapshots, capacity.block_size)
        self._seats = list(reversed(range(capacity.max_sequences)))  # the latest used goes first, as with blocks
        self._reserve = capacity.blocks // RESERVE_SHARE
        self._coming: set[bytes] = set()  # keys of known tokens that running requests have yet to compute
        self._too_large: Entry | None = None  # spares matching a long prompt again until blocks are released

    def cached_blocks(self, entry: Entry) -> int:
        """About how many blocks a waiting request would find in the prefix cache."""
        if not self._caching:
            return 0
        entry.extend_keys(len(entry.tokens))
        return self.pool.estimate_match(entry.keys, entry.reusable_blocks)

    def is_coming(self, entry: Entry) -> bool:
        """Whether a running request is about to cache the next block that this waiting one needs."""
        found = self.cached_blocks(entry)
        return self._caching and found < entry.reusable_blocks and entry.keys[found] in self._coming

    def place(self, entry: Entry) -> Supply:
        """Give a waiting request blocks for all its known tokens, so that no prompt is dropped half computed."""
        if entry is self._too_large:
            return Supply.SHORT
        if self._caching:
            entry.extend_keys(len(entry.tokens))
        cached = self.pool.match(entry.keys, entry.reusable_blocks)
        matched = len(cached)
        if self._snapshots:
            del cached[self._snapshots.reach(entry.keys, matched) :]
        private = self._blocks_for(len(entry.tokens)) - len(cached)
        supply = self._supply(private, revived=self.pool.count_free(cached))
        if supply is Supply.READY:
            self.pool.share(cached)
            entry.place(cached, self.pool.take(private))
            entry.seat = self._seats.pop()
            if self._snapshots:
                self._snapshots.place(entry, matched)
            self._coming.update(entry.keys[len(cached) :])
        elif supply is Supply.SHORT:
            self._too_large = entry
        return supply

    def grow(self) -> Supply:
        """Give every running request a slot for its next row, or none of them."""
        size = self._block_size
        full = [entry for entry in self._running if len(entry.blocks) * size == entry.planned < entry.end]
        supply = self._supply(len(full))
        if supply is Supply.READY:
            for entry in full:
                entry.blocks += self.pool.take(1)
        return supply

    def refill_reserve(self) -> None:
        if self.pool.empty < min(self._reserve, self.pool.free):
            self.pool.keep_empty(self._reserve - self._lent())

    def lend(self, entry: Entry, limit: int) -> int:
        """Cover as much of `limit` as empty blocks allow, and return how much that is."""
        if limit <= len(entry.blocks) * self._block_size:
            return limit
        entry.blocks += self.pool.take(min(self._blocks_for(limit) - len(entry.blocks), self.pool.empty))
        return min(limit, len(entry.blocks) * self._block_size)

    def take_back(self) -> None:
        """Release all lookahead. No step may be in flight, since it could be filling those slots."""
        for entry in self._running:
            needed = self._blocks_for(len(entry.tokens))
            self.pool.release(entry.blocks[needed:])
            del entry.blocks[needed:]
            entry.kept = min(entry.kept, needed)

    def publish(self, entry: Entry) -> None:
        """Offer the prefix cache the blocks in which a result has shown every position committed and computed."""
        if self._snapshots:
            self._snapshots.publish(entry)
        full = entry.computed // self._block_size
        if full <= entry.published or not self._caching:
            return
        entry.extend_keys(entry.computed)
        for index in range(entry.published, full):
            key = entry.keys[index]
            self.pool.publish(key, entry.blocks[index], prefix_hash(key, index + 1))
            self._coming.discard(key)
        entry.published = full

    def release(self, entry: Entry) -> None:
        """Steps run in order, so the blocks may go to the next step while one in flight still writes to them."""
        self.pool.release(entry.blocks)
        self._seats.append(entry.seat)
        if self._snapshots:
            self._snapshots.release(entry)
        self._coming.difference_update(entry.keys[entry.published :])
        self._too_large = None
        entry.displace()

    def _supply(self, count: int, revived: int = 0) -> Supply:
        """Whether `count` blocks can be had, once `revived` cached ones are held again."""
        if count <= self.pool.empty:
            return Supply.READY
        free, lent = self.pool.free - revived, self._lent()
        if count > free + lent:
            return Supply.SHORT
        # While lookahead stays within the reserve, plain decoding would evict just as much.
        return Supply.READY if count <= free and lent <= self._reserve else Supply.LENT

    def _lent(self) -> int:
        """Blocks that running requests hold beyond their known tokens and their next row, if they have one."""
        size, lent = self._block_size, 0
        for entry in self._running:
            beyond = len(entry.blocks) - min(entry.planned, entry.end - 1) // size - 1
            if beyond > 0 and entry.backlog <= 1:
                lent += beyond
        return lent

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)
