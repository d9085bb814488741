"""Where a draft model keeps the KV of the nodes that it has read in this step."""

from collections.abc import Sequence

from engine.drafting.interface import Path
from forerun_kernels.protocol import MAX_DETOUR


class TreeSlots:
    """Nodes take the slots after the root's as they come, up to `end`. Without `branches` they form one path."""

    def __init__(self, root: int, end: int, branches: bool = True) -> None:
        self.root = root
        self.parents: list[int] = []  # for each slot after the root's, as in `Span`
        self.tokens: list[int] = []
        self._end = end
        self._branches = branches
        self._slots: dict[Path, tuple[int, int]] = {(): (root, 0)}  # each with its detour

    def __contains__(self, path: Path) -> bool:
        return path in self._slots

    def slot(self, path: Path) -> int:
        return self._slots[path][0]

    def missing(self, path: Path) -> int | None:
        """How many of the path's nodes have no slot yet. None if they cannot all have one."""
        depth = len(path)
        while path[:depth] not in self._slots:
            depth -= 1
        count, free = len(path) - depth, self.root + 1 + len(self.tokens)
        in_line = free == self.root + 1 + depth
        detour = self._slots[path[:depth]][1] + (0 if in_line else count)
        fits = free + count <= self._end and detour <= MAX_DETOUR and (in_line or self._branches)
        return count if fits or not count else None

    def add(self, path: Path) -> bool:
        """Give the path's nodes slots, if they fit."""
        if (count := self.missing(path)) is None:
            return False
        for depth in range(len(path) - count + 1, len(path) + 1):
            parent, detour = self._slots[path[: depth - 1]]
            self.tokens.append(path[depth - 1])
            self.parents.append(parent)
            slot = self.root + len(self.tokens)
            self._slots[path[:depth]] = slot, detour + (slot != self.root + depth)
        return True

    def span_parents(self) -> Sequence[int]:
        """`Span.parents`, for a span that ends with the latest node."""
        return () if tuple(self.tokens) in self._slots else tuple(self.parents)  # one path needs none

    def along(self, tokens: Sequence[int]) -> list[int]:
        """The slots of as many of these tokens as were read."""
        slots = []
        for depth in range(1, len(tokens) + 1):
            if (found := self._slots.get(tuple(tokens[:depth]))) is None:
                break
            slots.append(found[0])
        return slots
