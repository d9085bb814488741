"""What a router believes that one replica's prefix cache holds."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping

MOST_HASHES = 32_768  # about 4 MB


class PrefixIndex:
    """Follows the replica's reports. Prompts on their way count too, so that a burst on a new prefix stays together."""

    def __init__(self) -> None:
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._coming: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._cached) + len(self._coming)

    def follow(self, changes: Mapping[int, bool]) -> None:
        for prefix_hash, cached in changes.items():
            if cached:
                self._cached[prefix_hash] = None
            else:
                self._cached.pop(prefix_hash, None)
        while len(self._cached) > MOST_HASHES:
            self._cached.popitem(last=False)

    def expect(self, prefix_hashes: Iterable[int]) -> None:
        for prefix_hash in prefix_hashes:
            self._coming[prefix_hash] += 1
            if prefix_hash in self._cached:
                self._cached.move_to_end(prefix_hash)

    def stop_expecting(self, prefix_hashes: Iterable[int]) -> None:
        for prefix_hash in prefix_hashes:
            self._coming[prefix_hash] -= 1
            if not self._coming[prefix_hash]:
                del self._coming[prefix_hash]

    def share(self, prefix_hashes: dict[int, float]) -> float:
        """How much of a prompt with these prefix hashes the replica would not have to compute."""
        for prefix_hash in reversed(prefix_hashes):
            if prefix_hash in self._cached or prefix_hash in self._coming:
                return prefix_hashes[prefix_hash]
        return 0.0
