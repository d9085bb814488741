"""What a proposer sees and what it gives. No proposer can change an answer: every guess is verified."""

from collections.abc import Callable, Generator, Hashable, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engine.checkpoint.files import ModelFiles
from engine.model.decoder import Decoder
from engine.model.weights import Weights
from engine.plan import DraftSpec, Plan
from engine.protocol import ProposerName, Request
from engine.ranks.rank import Rank
from forerun_kernels.sampling import SampleRow

Path = tuple[int, ...]
"""Names a node of a draft by its tokens, after the committed ones. The root has none."""


class Context(Protocol):
    """A running request, which stands at the node `draft` of the tree that is being guessed."""

    request: Request
    tokens: list[int]
    computed: int
    blocks: NDArray[np.int32]
    draft: Path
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

    def seek(self, path: Path) -> bool:
        """Stand at a node whose tokens `allows` passed. False if the grammar is too dear to follow it."""


class Guess(NamedTuple):
    token: int
    confidence: Hashable  # one of a bounded set of labels; the error of the priors is learnt for each
    prior: float  # the chance of acceptance, as far as the proposer can tell


class Guesser(Protocol):
    """A proposer's state for one request."""

    def guess(self) -> Sequence[Guess]:
        """Distinct tokens that may follow the draft, likeliest first. Asked once a node, and after its parent."""


@runtime_checkable
class Indexer(Protocol):
    """A guesser with work that grows with the text, even while it is not asked."""

    def update_index(self) -> None:
        """Do now what the next guess would have to."""


class Proposer(Protocol):
    """A source of guesses that cost next to nothing."""

    def begin(self, context: Context) -> Guesser | None:
        """None if there will be nothing to propose for this request."""

    def end(self, context: Context) -> None:
        """The request has left."""


Labelled = tuple[ProposerName, Proposer]

RANKED_TOKENS = 8


class Ranking(NamedTuple):
    """The target's `RANKED_TOKENS` likeliest tokens after a node, with their logprobs."""

    context: Context
    path: Path
    top: Sequence[tuple[int, float]]


@runtime_checkable
class Learner(Protocol):
    """A proposer that learns from every row that the target verifies, rejected ones too."""

    def learn(self, rankings: Sequence[Ranking]) -> None:
        """Called before the step's tokens are committed."""


class Reading(Enum):
    """What one pass of a draft model covers."""

    TREE = auto()  # any nodes, with their ancestors
    LEVEL = auto()  # only nodes whose parents it has read
    BLOCK = auto()  # it is asked at the root, and then answers for the nodes below without a pass
    CHAIN = auto()  # the same, but only along its own likeliest tokens, and in a pass for each


class Question(NamedTuple):
    context: Context
    path: Path
    row: SampleRow  # how the target will choose the token after the path
    depth: int = 1  # of the chain that is wanted


class Computed(NamedTuple):
    """What the target's last `forward` has left of a request: the positions from `start` up to `context.computed`."""

    context: Context
    start: int
    rows: Sequence[int]  # that computed them, among all the rows of that call


class DraftModel(Protocol):
    """A source of guesses that cost a forward pass, which a whole batch shares.

    It may write to the slots of a request's blocks past the committed tokens, and to no other request's.
    """

    reading: Reading

    def backlog(self, context: Context) -> int | None:
        """How many committed tokens it has yet to read. None if it cannot guess in this context."""

    def catch_up(self, context: Context, count: int) -> None:
        """Read `count` tokens of the backlog, but never its last."""

    def unread(self, context: Context, path: Path) -> int | None:
        """The rows that a guess after `path` takes beside the backlog. None if it cannot guess there."""

    def guess(self, questions: Sequence[Question]) -> list[Sequence[Guess]]:
        """A request's questions are adjacent, the most wanted first. One that finds no room gets no guesses."""

    def observe(self, computed: Sequence[Computed]) -> None:
        """The step has committed its tokens, so its trees are gone. Some of the requests have ended."""

    def forget(self, context: Context) -> None:
        """The request has left, or lost its blocks."""

    def blocks_reused(self, blocks: Sequence[int]) -> None: ...


Chain = Generator[Tensor, Tensor, None]
"""Yields logits [requests, vocab], valid until it goes on. It is sent the tokens of the first few, which go deeper."""


@runtime_checkable
class Chaining(DraftModel, Protocol):
    """A draft model that can read tokens which the host has yet to see."""

    def chain(self, contexts: Sequence[Context]) -> Chain:
        """Starts at their roots, at which it has not been asked in this step."""

    def chained(self, context: Context, path: Path) -> None:
        """What it turns out to have read."""


class LoadedDraft(NamedTuple):
    """A draft model's weights on one rank, before the KV cache has its size."""

    summary: str  # for the start-up log
    start: Callable[[Rank, Decoder], DraftModel] | None = None  # given the target's decoder; None if none is loaded
    taps: tuple[int, ...] = ()  # which that decoder must have


class DraftLoader(Protocol):
    """Makes one kind of `DraftModel`. The files are those that the setting `model` names, or else the target's."""

    noun: str  # such as "an EAGLE-3 head"

    def claims(self, files: ModelFiles) -> bool: ...

    def read(self, plan: Plan, files: ModelFiles) -> DraftSpec | None:
        """Before anything is deployed or loaded. Raises `StartupError` if it cannot draft.

        None leaves it to the next loader, where only `auto` has asked for this one.
        """

    def load(self, plan: Plan, draft: DraftSpec, rank: Rank, target: Weights, spare_bytes: int | None) -> LoadedDraft:
        """On each of its ranks. `spare_bytes` would otherwise lie idle; it is None where the KV cache takes all."""


Clock = Callable[[], float]
