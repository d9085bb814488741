"""What the scheduler knows about one request."""

from array import array

from engine.protocol import Capacity, Grant, Output, Request, Start
from engine.scheduling.prefixes import extend_keys

TRIAL_TOKENS = 16  # to commit alone in quarantine; a whole answer could hold up everyone else for minutes


class Entry:
    """A request's tokens, its blocks and how far it has come.

    While it runs, `computed <= planned <= len(blocks) * block_size`. Results tell `computed`. `planned` is the
    least that will be computed once the steps in flight have run; accepted drafts make it more.
    """

    def __init__(self, request: Request, capacity: Capacity, serial: int, added_at: float) -> None:
        self.request = request
        self.id = request.id
        self.precedence = (not request.quarantined, request.priority, not request.generated, serial)
        self.added_at = added_at
        self.tokens = array("i", request.prompt + request.generated)
        # The last token is never computed, so it needs no slot.
        self.end = min(capacity.max_model_len, len(request.prompt) + request.stopping.max_tokens) - 1
        self.lookahead = 0 if request.max_draft_tokens == 0 else capacity.first_lookahead
        self.passed_over = 0
        self.arrived = False  # the worker has the request
        self.started = False  # and has had a `Start` since its last admission
        self.computed = 0
        self.planned = 0
        self.blocks: list[int] = []
        self.kept = 0  # the worker's table agrees with `blocks` this far
        self.published = 0  # this many blocks came from the prefix cache or were offered to it
        self.keys: list[bytes] = []
        self.seat = 0
        self.snapshot_tokens = 0
        self.snapshot: int | None = None  # these two as in `Start`, until results show that they have been used
        self.new_snapshots: list[tuple[int, int]] = []
        self._block_size = capacity.block_size
        self._most_slots = capacity.max_model_len - 1
        self._quarantined_until = len(self.tokens) + TRIAL_TOKENS if request.quarantined else 0
        self._furthest = 0  # computed before any preemption
        self._granted_in = -1
        self._limit = 0
        self._hoped = 0  # where the last grant ends if a draft of the length asked for is accepted

    @property
    def quarantined(self) -> bool:
        return len(self.tokens) < self._quarantined_until

    @property
    def backlog(self) -> int:
        """Known tokens that no step has been asked to compute; zero or less while new ones are on their way."""
        return len(self.tokens) - self.planned

    @property
    def reusable_blocks(self) -> int:
        """How many blocks may come from the prefix cache. Rows that must yield logits cannot."""
        tokens = self._furthest if self.request.score_prompt else len(self.tokens) - 1
        return tokens // self._block_size

    def extend_keys(self, tokens: int) -> None:
        extend_keys(self.keys, self.tokens, tokens, self._block_size, self.request.cache_salt)

    def place(self, cached: list[int], private: list[int]) -> None:
        self.blocks = cached + private
        self.kept = self.published = len(cached)
        self.computed = self.planned = self._hoped = len(cached) * self._block_size
        self.started = False

    def start(self) -> Start:
        return Start(self.id, tuple(self.blocks[: self.kept]), self.seat, self.snapshot, tuple(self.new_snapshots))

    def displace(self) -> None:
        self.blocks = []
        self._furthest = max(self._furthest, self.computed)

    def wish(self) -> int:
        """The limit that leaves slots for a draft, even after the step in flight has had its own accepted.

        A tree has more slots than positions, so it may reach past the answer's end.
        """
        limit = self._hoped if self._hoped > self.planned else self.planned
        limit = (limit + 1 if limit < self.end else self.end) + self.lookahead
        return limit if limit < self._most_slots else self._most_slots

    def grant(self, number: int, rows: int, limit: int) -> Grant:
        """Plan `rows` known tokens, and a draft in what is left below `limit`."""
        self.planned += rows
        hoped = self.planned + self.lookahead
        self._hoped = hoped if hoped < limit else limit
        self._granted_in = number
        self._limit = limit
        kept, self.kept = self.kept, len(self.blocks)
        return Grant(self.id, limit, kept, tuple(self.blocks[kept:]) if kept < self.kept else ())

    def advance(self, number: int, output: Output) -> None:
        self.tokens.extend(output.tokens)
        self.lookahead = output.lookahead
        self.computed = least = output.computed
        if self._granted_in > number and self._limit > least:
            least += 1
            hoped = least + self.lookahead
            self._hoped = hoped if hoped < self._limit else self._limit
        else:
            self._hoped = least
        # With no token from its last row, the request waits for its grammar, and has used none of what was planned.
        if least > self.planned or (not output.tokens and output.computed == len(self.tokens) - 1):
            self.planned = least
