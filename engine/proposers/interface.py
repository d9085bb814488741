"""What a proposer sees and what it gives. No proposer can change an answer: every guess is verified."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from engine.model.inputs import Span
from engine.protocol import ProposerName, Request
from kernels.sampling import SampleRow


class Context(Protocol):
    """A running request. `draft` holds the tokens guessed so far in this step, after the committed `tokens`."""

    request: Request
    tokens: list[int]
    computed: int
    blocks: NDArray[np.int32]
    draft: list[int]

    @property
    def remaining(self) -> int:
        """How many more tokens the length limits allow."""

    def allows(self, token: int) -> bool:
        """Whether the sampler could choose `token` after the draft."""

    def ends_with(self, token: int) -> bool:
        """Whether `token` after the draft would be an end token."""

    def forced_text(self) -> str:
        """What the grammar demands after the draft."""

    def sample_row(self) -> SampleRow:
        """How the target will choose the token after the draft, noise included."""

    def extend_draft(self, token: int) -> None:
        """Add a token that `allows` passed."""


class Guess(NamedTuple):
    token: int
    confidence: Hashable  # one of a bounded set of labels; acceptance is learnt for each
    prior: float  # the chance of acceptance to assume for that label until it has been measured


class Guesser(Protocol):
    """A proposer's state for one request."""

    def guess(self) -> Guess | None:
        """The token after the context's draft. Called at most once for each length of the draft, in order."""


class Proposer(Protocol):
    """A source of guesses that cost next to nothing."""

    name: ProposerName

    def begin(self, context: Context) -> Guesser | None:
        """None if there will be nothing to propose for this request."""

    def end(self, context: Context) -> None:
        """The request has left."""


class DraftModel(Protocol):
    """A source of guesses that cost a forward pass, which a whole batch shares."""

    recurrent: bool  # each token of a backlog takes a pass, and none may be left for `guess` but the last

    def backlog(self, context: Context) -> int | None:
        """How many tokens the model must read before its next guess. None if it cannot guess in this context."""

    def catch_up(self, context: Context, count: int) -> None:
        """Read `count` tokens of the backlog, but never its last."""

    def guess(self, contexts: Sequence[Context]) -> list[Guess | None]: ...

    def observe(self, contexts: Sequence[Context], spans: Sequence[Span]) -> None:
        """The target's last pass ran these spans, and the contexts have committed what it gave. Some have ended."""

    def settle(self, context: Context) -> None:
        """A step has committed tokens: forget what was read of the draft and turned out wrong."""

    def forget(self, context: Context) -> None:
        """The request has left, or lost its blocks."""

    def blocks_reused(self, blocks: Sequence[int]) -> None: ...


Clock = Callable[[], float]
