"""Which requests go without free guesses for a while, since none of theirs is bought though other requests' are.

The controller pauses guessing only while it does not pay as a whole, so a few that copy would keep all guessing.
"""

from collections.abc import Mapping
from dataclasses import dataclass

_IDLE_SHARE = 0.01  # of the time
_LONGEST = 32  # steps


@dataclass(eq=False)
class Pause:
    """One request's."""

    misses: int = 0  # times in a row that it guessed in vain
    until: int = 0  # the step in which it guesses again


class Pauses:
    def __init__(self) -> None:
        self._step = 0

    def is_over(self, pause: Pause) -> bool:
        return self._step >= pause.until

    def end_step(self, drafted: Mapping[Pause, bool], share: float) -> None:
        """`drafted` has the requests that could draft. `share` is how much of a step it takes if all guess."""
        longest = min(int(share / _IDLE_SHARE), _LONGEST) if any(drafted.values()) else 0
        for pause, has_draft in drafted.items():
            if has_draft:
                pause.misses = pause.until = 0
            elif longest and self.is_over(pause):
                pause.until = self._step + 1 + min(pause.misses, longest)
                pause.misses = min(2 * pause.misses + 1, _LONGEST)
        self._step += 1
