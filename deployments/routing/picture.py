"""What a router believes that one replica's prefix cache holds."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping

MOST_LANDMARKS = 32_768  # about 4 MB


class Picture:
    """Follows the replica's reports. Prompts on their way count too, so that a burst on a new prefix stays together."""

    def __init__(self) -> None:
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._coming: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._cached) + len(self._coming)

    def follow(self, changes: Mapping[int, bool]) -> None:
        for landmark, cached in changes.items():
            if cached:
                self._cached[landmark] = None
            else:
                self._cached.pop(landmark, None)
        while len(self._cached) > MOST_LANDMARKS:
            self._cached.popitem(last=False)

    def expect(self, landmarks: Iterable[int]) -> None:
        for landmark in landmarks:
            self._coming[landmark] += 1
            if landmark in self._cached:
                self._cached.move_to_end(landmark)

    def stop_expecting(self, landmarks: Iterable[int]) -> None:
        for landmark in landmarks:
            self._coming[landmark] -= 1
            if not self._coming[landmark]:
                del self._coming[landmark]

    def share(self, landmarks: dict[int, float]) -> float:
        """How much of a prompt with these landmarks the replica would not have to compute."""
        for landmark in reversed(landmarks):
            if landmark in self._cached or landmark in self._coming:
                return landmarks[landmark]
        return 0.0
