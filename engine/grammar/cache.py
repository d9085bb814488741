"""A cache bounded by the size of what it holds."""

from collections import OrderedDict
from typing import Generic, TypeVar

Value = TypeVar("Value")


class SizedCache(Generic[Value]):
    """Drops the least recently used entries once their sizes add up to more than `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._capacity = capacity
        self._entries: OrderedDict[str, tuple[Value, int]] = OrderedDict()

    def get(self, key: str) -> Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: str, value: Value, size: int) -> None:
        if key in self._entries or size > self._capacity:
            return
        self._entries[key] = value, size
        self._free -= size
        while self._free < 0:
            _, (_, freed) = self._entries.popitem(last=False)
            self._free += freed
