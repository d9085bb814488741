"""What a router and a replica say to each other, over the one channel between them."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from prometheus_client import Metric

from engine.protocol import Output, ReplicaFingerprint, Request

Refusal = Literal["queue_full", "unauthorized", "invalid", "too_large", "unavailable"]

HEARTBEAT_SECONDS = 1.0  # a replica reports at least this often


class Milestones(NamedTuple):
    """Of one choice, in seconds after it was first submitted. None is not yet."""

    started: float | None = None  # its first step went to a worker
    first_token: float | None = None


class Submit(NamedTuple):
    """The choices of one prompt."""

    choices: tuple[Request, ...]
    failover: bool  # another replica was lost while it held them
    age: float  # seconds since they were first submitted
    milestones: tuple[Milestones, ...] = ()  # of each choice, if they resume


class Withdraw(NamedTuple):
    request_ids: tuple[str, ...]
    aborted: bool  # otherwise they will resume


class Counts(NamedTuple):
    """Replicas keep a router's figures too, so that a scrape of any router gives the same ones."""

    refusals: Mapping[Refusal, int]
    compile_seconds: Sequence[float]


class Scrape(NamedTuple):
    """Asks for `Scraped`."""


class Hello(NamedTuple):
    """A replica's first message."""

    name: str
    fingerprint: ReplicaFingerprint
    max_model_len: int  # below the plan's, where that did not fit in memory


class Report(NamedTuple):
    """A replica's one message a step to a router, however many streams there are."""

    outputs: Sequence[Output]
    started: Sequence[str]  # requests that have just gone to the worker
    prefix_hashes: Mapping[int, bool]  # those that came into the prefix cache (True) or left it
    others: int  # requests held for other routers
    quarantined: str | None  # the quarantined request that has the worker to itself
    draining: bool  # it ends once every router has hung up


class Scraped(NamedTuple):
    families: list[Metric]


ToReplica = Submit | Withdraw | Counts | Scrape
ToRouter = Report | Scraped
