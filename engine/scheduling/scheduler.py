"""Continuous batching: which requests run in each step, and how far."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from engine.protocol import Capacity, Grant, Output, Request, Start, Step, StepResult
from engine.scheduling.blocks import BlockPool
from engine.scheduling.chunks import cut_chunks
from engine.scheduling.entry import Entry
from engine.scheduling.pacing import Pacer, Work, stream_work
from engine.scheduling.tables import Supply, Tables
from engine.scheduling.waiting import WaitingQueue

STEPS_IN_FLIGHT = 2


class Load(NamedTuple):
    running: int
    waiting: int
    used_blocks: int
    total_blocks: int


@dataclass
class Events:
    """Queue times and cache figures count each request once, at its first start."""

    queue_seconds: list[float] = field(default_factory=list)
    preemptions: int = 0
    cache_queries: int = 0  # tokens
    cache_hits: int = 0


class Scheduler:
    """Plans a step while the one before still runs.

    When blocks run short it first waits for that step's result, which tells exactly who needs what. So lookahead for
    drafts is taken back, and requests are preempted, only while nothing is in flight.
    """

    def __init__(self, capacity: Capacity, clock: Callable[[], float] = time.monotonic) -> None:
        self._capacity = capacity
        self._clock = clock
        self._seats = min(capacity.max_sequences, capacity.token_budget)  # whoever runs can always have a row
        self._entries: dict[str, Entry] = {}
        self._running: dict[str, Entry] = {}
        self._tables = Tables(capacity, self._running.values())
        self._waiting = WaitingQueue(self._tables.cached_blocks)
        self._pacer = Pacer()
        self._departures: list[str] = []
        self._in_flight: deque[dict[str, Entry]] = deque()  # who ran when each step was planned
        self._serials = count()
        self._number = 0
        self._events = Events()

    @property
    def idle(self) -> bool:
        return not (self._entries or self._departures or self._in_flight)

    @property
    def quarantined(self) -> str | None:
        """The quarantined request that has the worker to itself."""
        entry = next(iter(self._running.values()), None)
        return entry.id if entry and entry.quarantined else None

    @property
    def pool(self) -> BlockPool:
        return self._tables.pool

    def load(self) -> Load:
        pool = self.pool
        return Load(len(self._running), len(self._waiting), pool.total - pool.free, pool.total)

    def drain_events(self) -> Events:
        events, self._events = self._events, Events()
        return events

    def add(self, choices: Sequence[Request]) -> None:
        """Queue all the choices or none. Like any request, each waits for a prefix that another is computing."""
        ids = {request.id for request in choices}
        if len(ids) < len(choices) or not self._entries.keys().isdisjoint(ids):
            raise ValueError(f"A request id is used twice, among {sorted(ids)}.")
        longest = self._capacity.max_model_len - 1
        if not all(0 < len(request.prompt) <= longest - len(request.generated) for request in choices):
            raise ValueError(f"A prompt must have from 1 to {longest} tokens.")
        for request in choices:
            entry = self._entries[request.id] = Entry(request, self._capacity, next(self._serials), self._clock())
            self._waiting.add(entry)

    def abort(self, request_id: str) -> None:
        entry = self._entries.get(request_id)
        if entry is None:
            return
        if entry.arrived:
            self._departures.append(request_id)
        self._remove(entry)

    def plan(self) -> Step | None:
        """The next step, or None if there is nothing to send before the next result or request."""
        if len(self._in_flight) == STEPS_IN_FLIGHT or not (self._isolate() and self._grow() and self._admit()):
            return None
        self._tables.refill_reserve()

        number, lend = self._number, self._tables.lend
        decoding, prompts = self._split_running()
        streams = stream_work(decoding)
        chunks = self._cut(prompts, streams)
        scheduled = [*decoding, *chunks]
        if not scheduled and not self._departures:
            return None

        full = any(entry.backlog > chunks.get(entry, 0) for entry in prompts)
        self._pacer.planned(streams, Work.of(chunks.items()), full)
        arrivals, starts = self._start([entry for entry in scheduled if not entry.started])
        grants: list[Grant] = [entry.grant(number, 1, lend(entry, entry.wish())) for entry in decoding]
        grants += [entry.grant(number, rows, entry.planned + rows) for entry, rows in chunks.items()]
        draft_budget = self._capacity.token_budget - len(decoding) - sum(chunks.values())
        competing = len(prompts) + min(len(self._waiting), self._seats - len(self._running)) if prompts else 0
        step = Step(number, tuple(self._departures), arrivals, starts, tuple(grants), draft_budget, competing > 1)

        self._departures.clear()
        self._in_flight.append(self._running.copy())
        self._number += 1
        return step

    def absorb(self, result: StepResult) -> list[Output]:
        """Take in the oldest step's result, and return the outputs that clients must see."""
        if not self._in_flight or result.number != self._number - len(self._in_flight):
            raise ValueError(f"Step {result.number} is not the oldest one in flight.")
        ran = self._in_flight.popleft()
        self._pacer.observe(sum(result.seconds) - result.seconds.wait)
        outputs = []
        for output in result.outputs:
            entry = self._entries.get(output.request_id)
            if entry is None or entry is not ran.get(output.request_id):
                continue  # aborted, even if its id is in use again
            outputs.append(output)
            if output.finish is None or output.finish.reason != "error":
                entry.advance(result.number, output)
                self._tables.publish(entry)
            if output.finish is not None:
                self._remove(entry)
        return outputs

    def _cut(self, prompts: list[Entry], streams: Work) -> dict[Entry, int]:
        if not prompts or self._pacer.wants_streams_alone(streams, prompts):
            return {}
        return cut_chunks(prompts, self._pacer.allowance(streams), self._capacity.token_budget - int(streams.rows))

    def _isolate(self) -> bool:
        """Clear the worker for a request in quarantine. False if that takes the result of the step in flight."""
        if not (self._waiting and self._waiting.first.quarantined) or self.quarantined:
            return True
        if self._in_flight:
            return False
        for entry in list(self._running.values()):
            self._preempt(entry)
        return True

    def _grow(self) -> bool:
        """Find a slot for each running request's next row. False if that takes the result of the step in flight."""
        if self._tables.grow() is Supply.READY:
            return True
        if self._in_flight:
            return False
        self._tables.take_back()
        while self._tables.grow() is not Supply.READY:
            self._preempt(max(self._running.values(), key=attrgetter("precedence")))
        return True

    def _admit(self) -> bool:
        """Admit whoever can begin in this step. False if that takes the result of the step in flight."""
        if not self._waiting or len(self._running) == self._seats:
            return True
        decoding, prompts = self._split_running()
        rows = min(self._pacer.allowance(stream_work(decoding)).rows, self._capacity.token_budget - len(decoding))
        while self._waiting and len(self._running) < self._seats and not self.quarantined:
            if (entry := self._next_to_admit(prompts, rows)) is None:
                break
            supply = self._tables.place(entry)
            if supply is Supply.SHORT:
                break
            if supply is Supply.READY:
                self._waiting.admit(entry)
                self._running[entry.id] = entry
                prompts.append(entry)
            elif self._in_flight:
                return False
            else:
                self._tables.take_back()
        return True

    def _next_to_admit(self, prompts: list[Entry], rows: float) -> Entry | None:
        """The first in line, once a step of `rows` has some for it. Until then, a shorter prompt that would get some.

        That one must be shorter than the longest that is being read, so the first in line cannot wait for ever.
        """
        priority = self._waiting.first.request.priority
        ahead = [entry.backlog for entry in prompts if entry.request.priority <= priority]
        if sum(ahead) < max(rows, 1) and not self._tables.is_coming(entry := self._waiting.peek()):
            return entry
        if not ahead or self._waiting.first.quarantined:
            return None
        size = self._capacity.block_size
        left = {each: len(each.tokens) - self._tables.cached_blocks(each) * size for each in self._waiting.candidates()}
        for entry in sorted(left, key=left.__getitem__):
            if left[entry] >= max(ahead) or sum(other for other in ahead if other <= left[entry]) >= max(rows / 2, 1):
                break
            if not self._tables.is_coming(entry):
                return entry
        return None

    def _split_running(self) -> tuple[list[Entry], list[Entry]]:
        """Those with one row to compute and those with more, less those that a step in flight is sure to end."""
        decoding, prompts = [], []
        for entry in self._running.values():
            if entry.backlog > 1:
                prompts.append(entry)
            elif entry.planned < entry.end:
                decoding.append(entry)
        return decoding, prompts

    def _start(self, entries: list[Entry]) -> tuple[tuple[Request, ...], tuple[Start, ...]]:
        arrivals = [entry for entry in entries if not entry.arrived]
        for entry in (entry for entry in arrivals if not entry.request.generated):
            self._events.queue_seconds.append(self._clock() - entry.added_at)
            if self._capacity.prefix_caching:
                self._events.cache_queries += len(entry.tokens)
                self._events.cache_hits += entry.computed
        for entry in entries:
            entry.arrived = entry.started = True
        starts = tuple(entry.start() for entry in entries)
        return tuple(entry.request for entry in arrivals), starts

    def _preempt(self, entry: Entry) -> None:
        self._tables.release(self._running.pop(entry.id))
        # One that has passed its trial waits behind those in quarantine.
        entry.precedence = (not entry.quarantined, *entry.precedence[1:])
        self._waiting.add(entry)
        self._events.preemptions += 1

    def _remove(self, entry: Entry) -> None:
        del self._entries[entry.id]
        if entry.id in self._running:
            self._tables.release(self._running.pop(entry.id))
        else:
            self._waiting.remove(entry)
