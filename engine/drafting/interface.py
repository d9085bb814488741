"""What a proposer sees and what it gives. No proposer can change an answer: every guess is verified."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from engine.checkpoint.files import ModelFiles
from engine.model.decoder import Decoder, Span
from engine.model.weights import Weights
from engine.plan import DraftSpec, Plan
from engine.protocol import ProposerName, Request
from engine.ranks.rank import Rank
from forerun_kernels.sampling import SampleRow


class Context(Protocol):
    """A running request. `draft` holds the tokens guessed so far in this step, after the committed `tokens`."""

    request: Request
    tokens: list[int]
    computed: int
    blocks: NDArray[np.int32]
    draft: list[int]
    seat: int
    state: int  # the slot of a recurrent target's state after the computed tokens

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

    def extend_draft(self, token: int) -> bool:
        """Add a token that `allows` passed. False if the grammar is too dear for the draft to go on."""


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

    def begin(self, context: Context) -> Guesser | None:
        """None if there will be nothing to propose for this request."""

    def end(self, context: Context) -> None:
        """The request has left."""


Labelled = tuple[ProposerName, Proposer]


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


class LoadedDraft(NamedTuple):
    """A draft model's weights on one rank, before the KV cache has its size."""

    summary: str  # for the start-up log
    start: Callable[[Rank, Decoder], DraftModel] | None = None  # given the target's decoder; None if none is loaded
    taps: tuple[int, ...] = ()  # which that decoder must have


class DraftLoader(Protocol):
    """Makes one kind of `DraftModel`. The files are those that the setting `model` names, or else the target's."""

    noun: str  # such as "an EAGLE-3 head"

    def claims(self, files: ModelFiles) -> bool: ...

    def read(self, plan: Plan, files: ModelFiles) -> DraftSpec:
        """Before anything is deployed, and without the weights. Raises `StartupError` if it cannot draft."""

    def load(self, plan: Plan, draft: DraftSpec, rank: Rank, target: Weights, spare_bytes: int | None) -> LoadedDraft:
        """On each of its ranks. `spare_bytes` would otherwise lie idle; it is None where the KV cache takes all."""


Clock = Callable[[], float]
