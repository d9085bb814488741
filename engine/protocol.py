"""The messages between router, scheduler and worker: plain, typed and immutable.

A request has tokens *known* (its prompt and what was committed) and tokens *computed* (those with valid KV).
A step closes the gap. The worker owns the tokens and the scheduler only grants KV slots, which is why the
scheduler can plan a step before it has seen the result of the one before.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

ProposerName = str  # one of `engine.drafting.registry.LABELS`


@dataclass(frozen=True)
class Sampling:
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Stopping:
    max_tokens: int  # at least 1; the worker also stops at the context's limit
    min_tokens: int = 0
    ignore_eos: bool = False
    token_ids: tuple[int, ...] = ()
    strings: tuple[str, ...] = ()  # none is empty
    include_stop: bool = False  # keep the stop string, or the stop token's text
    skip_special_tokens: bool = True  # special tokens add no bytes to the text
    shown_tokens: tuple[int, ...] = ()  # but these do: they are tags that the router's parsers must see


class ThinkingBudget(NamedTuple):
    """Thinking that opens the reply is closed by force once it has this many tokens."""

    tokens: int
    opening: str  # empty if the prompt ends inside the thinking
    closing: str


@dataclass(frozen=True)
class Grammar:
    key: str  # equal keys mean equal grammars
    serialized: str


@dataclass(frozen=True)
class Request:
    """One choice of one prompt, validated by the router."""

    id: str
    prompt: tuple[int, ...]  # at least one token, and fewer than `max_model_len`
    sampling: Sampling
    stopping: Stopping
    logprobs: int | None = None  # report logprobs, with this many alternatives
    score_prompt: bool = False  # report them for the prompt too, which then cannot come from the prefix cache
    prompt_logprobs: int | None = None  # the prompt's then have ranks, and this many alternatives instead
    logprob_token_ids: tuple[int, ...] = ()  # the answer's alternatives, instead of the likeliest
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the answer may not hold
    thinking_budget: ThinkingBudget | None = None
    grammar: Grammar | None = None
    prediction: str | None = None
    max_draft_tokens: int | None = None  # this request's ceiling; 0 turns speculation off
    cache_salt: str = ""
    priority: int = 0  # lower goes first
    public_id: str = ""  # what the client sees, and may have chosen; unlike `id`, it need not be unique
    trace_parent: str = ""  # the caller's W3C `traceparent`, as it was sent
    trace_state: str = ""
    generated: tuple[int, ...] = ()  # it resumes after these, which did not end it; never with `score_prompt`
    quarantined: bool = False  # it may be what killed a replica, so its next tokens are made with nothing beside it


class ReplicaFingerprint(NamedTuple):
    """Two replicas of one plan give the same bits if this is equal."""

    weights: frozenset[str] = frozenset()  # digests of a folder's files, as the replica's machines have them
    arithmetic: tuple[str, ...] = ()  # of each rank


@dataclass(frozen=True)
class Capacity:
    """What a worker that has started tells its scheduler."""

    blocks: int  # enough for one request of `max_model_len` tokens, whose last token needs no slot
    block_size: int
    max_model_len: int
    max_sequences: int
    token_budget: int  # rows a step: prompt chunks, last tokens and drafts
    first_lookahead: int  # slots for drafts until a request's first `Output` says otherwise
    prefix_caching: bool
    fingerprint: ReplicaFingerprint = field(default_factory=ReplicaFingerprint)
    snapshots: int | None = None  # of a recurrent state, for the prefix cache; None if the model has no such state


class Start(NamedTuple):
    """A request begins to run, or resumes after a preemption, on shared blocks from the prefix cache.

    They cover fewer tokens than are known, so that the last one is computed privately.
    """

    request_id: str
    cached_blocks: tuple[int, ...]
    seat: int = 0  # below `max_sequences`, and no other running request's
    snapshot: int | None = None  # the recurrent state at the end of the cached blocks
    new_snapshots: tuple[tuple[int, int], ...] = ()  # in order: a number of tokens, and where the state after them goes


class Grant(NamedTuple):
    """In this step the request may compute positions below `limit`, which its blocks cover.

    Its block table becomes `table[:kept_blocks] + new_blocks`; new blocks are private and hold nothing yet.
    With more than one token left to compute, the worker computes up to `limit` or the last known token, and
    drafts nothing. With one left, the rest of the slots may take a draft. The worker ignores a grant for a
    request that has ended, and only updates the table if `limit` is not past what is computed.
    """

    request_id: str
    limit: int
    kept_blocks: int
    new_blocks: tuple[int, ...] = ()


class Step(NamedTuple):
    """What changed since the step before. Steps run in numbered order, and fields apply in this order.

    A preempted request needs no word: it gets no grant until its next `Start`, and the worker keeps its tokens.
    """

    number: int
    departures: tuple[str, ...] = ()  # aborted; a request that ended by itself is already gone
    arrivals: tuple[Request, ...] = ()  # once each, with the first `Start`
    starts: tuple[Start, ...] = ()
    grants: tuple[Grant, ...] = ()
    draft_budget: int = 0  # rows left for drafts
    prompts_compete: bool = False  # several are being read, or have seats and wait to be


class Logprobs(NamedTuple):
    logprob: float
    top: tuple[tuple[int, float], ...]
    rank: int = 0  # from 1, where it was asked for


class Finish(NamedTuple):
    reason: Literal["stop", "length", "error"]
    cut: int = 0  # bytes to drop from the end of the text: from a stop string on, or the ending token's
    stop: str | int | None = None  # the request's stop string or stop token that matched
    error: str = ""
    clients_fault: bool = False  # of the error


class Output(NamedTuple):
    """What one step did for one request."""

    request_id: str
    computed: int
    cached_tokens: int  # of the prompt, at its first start
    tokens: tuple[int, ...] = ()  # newly committed; an ending token is among them
    logprobs: tuple[Logprobs, ...] = ()  # one for each of `tokens`, if asked for
    prompt_logprobs: tuple[Logprobs, ...] = ()  # the next ones, starting with the prompt's second token
    # One for each level of the draft, none past the request's end: the accepted path's, then the deepest branch's.
    drafted_by: tuple[ProposerName, ...] = ()
    accepted: int = 0  # the first this many draft tokens were committed
    lookahead: int = 0  # slots that the request's draft could use in a step to come
    finish: Finish | None = None
    reproducible: bool = True  # a router clears this after a failover to a replica that rounds in another way
    draft_rows: int = 0  # that the target verified: all of the draft's nodes, siblings included


class Phases(NamedTuple):
    """Seconds of one step. `wait` is the worker's idle time before it, while requests were running."""

    propose: float = 0.0
    mask: float = 0.0
    forward: float = 0.0
    verify: float = 0.0
    wait: float = 0.0


class StepResult(NamedTuple):
    number: int
    outputs: tuple[Output, ...]  # for each request that computed something, waits for its grammar, or failed
    rows: int = 0
    seconds: Phases = Phases()
    speedup: float = 1.0  # the running estimate against plain decoding
