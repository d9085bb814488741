"""How many rows of prompts go into a step."""

from collections.abc import Iterable, Iterator

from engine.protocol import StepResult
from engine.scheduling.entry import Entry

STEP_SECONDS = 2.0
FIRST_ROWS = 192  # until a step has been timed
FEWEST_ROWS = 32  # fewer would stream all the weights for too little
GROWTH = 4  # a step's time is trusted for this many times its rows
SCORED_ROWS = 256  # each of these needs logits over the whole vocabulary


class Chunker:
    """Learns how many rows take about `STEP_SECONDS`, and cuts prompts to fit."""

    def __init__(self, token_budget: int) -> None:
        self._token_budget = token_budget
        self._paced_rows = FIRST_ROWS

    def observe(self, result: StepResult) -> None:
        seconds = result.seconds.forward + result.seconds.verify
        if seconds <= 0 or result.rows < FEWEST_ROWS:
            return
        rows = min(int(result.rows * STEP_SECONDS / seconds), GROWTH * result.rows)
        # Rows are cheaper in a larger step, so a quick one only shows that at least this many fit.
        self._paced_rows = rows if seconds > STEP_SECONDS else max(rows, self._paced_rows)

    def allowance(self, decoding: int) -> int:
        """Rows for prompts, beside this many requests that decode."""
        return min(max(self._paced_rows - decoding, FEWEST_ROWS), self._token_budget - decoding)

    def cut(self, prompts: Iterable[Entry], decoding: int) -> Iterator[tuple[Entry, int]]:
        """Each request that gets a chunk, by priority and then in the order given, with the chunk's rows."""
        left = self.allowance(decoding)
        # A step may run a little over to finish a prompt, rather than leave a sliver for a step of its own.
        stretch = min(left // 4, self._token_budget - decoding - left)
        scored = SCORED_ROWS
        for entry in sorted(prompts, key=lambda entry: entry.request.priority):
            rows = entry.backlog if entry.backlog <= left + stretch else left
            if entry.request.score_prompt:
                rows = min(rows, scored)
                scored -= rows
            if rows > 0:
                yield entry, rows
                left -= rows
            if left <= 0:
                return
