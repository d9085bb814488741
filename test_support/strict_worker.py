"""A worker without a model, which holds a scheduler to every rule of the protocol.

A KV slot stores the whole prefix that it was computed from, so reading a wrong or stale slot cannot go unnoticed.
"""

import random
import zlib
from collections import defaultdict, deque
from dataclasses import dataclass, field

from engine.protocol import Capacity, Finish, Logprobs, Output, Phases, Request, Sampling, StepResult, Stopping
from engine.scheduling.scheduler import Scheduler


def make_capacity(**changes):
    defaults = Capacity(
        blocks=64,
        block_size=2,
        max_model_len=33,
        max_sequences=8,
        token_budget=64,
        first_lookahead=4,
        prefix_caching=True,
    )
    return Capacity(**{**vars(defaults), **changes})


def make_request(name, prompt, max_tokens=4, *, seed=0, may_stop=False, **fields):
    return Request(name, tuple(prompt), Sampling(seed=seed), Stopping(max_tokens, ignore_eos=not may_stop), **fields)


def _draw(request, tokens):
    return zlib.crc32(bytes(tokens), request.sampling.seed) >> 8


def _finish(request, tokens, max_model_len):
    if not request.stopping.ignore_eos and _draw(request, tokens) % 13 == 0:
        return Finish("stop")
    if len(tokens) == min(max_model_len, len(request.prompt) + request.stopping.max_tokens):
        return Finish("length")
    return None


def answer_alone(request, max_model_len):
    tokens = list(request.prompt)
    while True:
        tokens.append(_draw(request, tokens) % 2)
        if _finish(request, tokens, max_model_len):
            return tokens[len(request.prompt) :]


@dataclass
class _Row:
    request: Request
    tokens: list
    lookahead: int
    table: list = field(default_factory=list)
    shared: int = 0
    computed: int = 0
    scored: int = 0
    cached_tokens: int | None = None


class StrictWorker:
    """Drafts `lookahead` tokens (a random number if None), each of them right with probability `accuracy`."""

    def __init__(self, capacity, *, seed=0, lookahead=None, accuracy=0.7, seconds=lambda positions: 0, failing=()):
        self.capacity, self.lookahead, self.accuracy = capacity, lookahead, accuracy
        self.seconds, self.failing = seconds, failing
        self.random = random.Random(seed)
        self.rows = {}
        self.slots = {}
        self.next_number = 0

    def execute(self, step):
        assert step.number == self.next_number
        self.next_number += 1
        for request_id in step.departures:
            self.rows.pop(request_id, None)
        for request in step.arrivals:
            assert request.id not in self.rows
            assert request.id in {start.request_id for start in step.starts}
            self.rows[request.id] = _Row(request, list(request.prompt), self.capacity.first_lookahead)
        for start in step.starts:
            self._start(self.rows[start.request_id], start.cached_blocks)
        grants = [(self.rows[grant.request_id], grant) for grant in step.grants if grant.request_id in self.rows]
        for row, grant in grants:
            self._update_table(row, grant)
        work = [(row, grant.limit) for row, grant in grants if grant.limit > row.computed]
        self._check_batch(work, step.draft_budget)

        outputs, positions, budget = [], [], step.draft_budget
        for row, limit in work:
            draft = self._propose(row, min(limit - row.computed - 1, budget))
            budget -= len(draft)
            positions += range(row.computed, min(limit, len(row.tokens)) + len(draft))
            outputs.append(self._run(row, limit, draft))
        return StepResult(step.number, tuple(outputs), len(positions), Phases(forward=self.seconds(positions)))

    def _start(self, row, cached_blocks):
        row.table, row.shared = list(cached_blocks), len(cached_blocks)
        row.computed = len(cached_blocks) * self.capacity.block_size
        assert row.computed < len(row.tokens)
        if row.request.score_prompt and row.scored < len(row.request.prompt) - 1:
            assert row.computed <= row.scored
        if row.cached_tokens is None:
            row.cached_tokens = row.computed

    def _update_table(self, row, grant):
        assert row.computed <= grant.kept_blocks * self.capacity.block_size
        assert grant.kept_blocks <= len(row.table)
        row.table[grant.kept_blocks :] = grant.new_blocks
        assert all(0 <= block < self.capacity.blocks for block in row.table)
        assert grant.limit <= len(row.table) * self.capacity.block_size
        assert grant.limit < self.capacity.max_model_len
        for block in grant.new_blocks:
            for offset in range(self.capacity.block_size):
                self.slots.pop((block, offset), None)

    def _check_batch(self, work, draft_budget):
        assert len(work) <= self.capacity.max_sequences
        known = sum(min(limit, len(row.tokens)) - row.computed for row, limit in work)
        assert 0 <= draft_budget <= self.capacity.token_budget - known
        holders = defaultdict(int)
        for row, _ in work:
            for block in row.table:
                holders[block] += 1
        for row, _ in work:
            writable = row.computed // self.capacity.block_size
            assert writable >= row.shared
            assert all(holders[block] == 1 for block in row.table[writable:])

    def _propose(self, row, most):
        if len(row.tokens) - row.computed > 1:
            return []
        ceiling = row.request.max_draft_tokens
        wanted = self.random.randrange(2 * row.lookahead + 1) if self.lookahead is None else self.lookahead
        most = min(most, len(row.request.prompt) + row.request.stopping.max_tokens - len(row.tokens) - 1)
        draft = []
        for _ in range(min(wanted, most, most if ceiling is None else ceiling)):
            wrong = self.random.random() >= self.accuracy
            draft.append((_draw(row.request, row.tokens + draft) + wrong) % 2)
        return draft

    def _forward(self, row, tokens):
        size = self.capacity.block_size
        for position in range(len(tokens)):
            slot = (row.table[position // size], position % size)
            content = (row.request.cache_salt, bytes(tokens[: position + 1]))
            if position < row.computed:
                assert self.slots.get(slot) == content
            else:
                self.slots[slot] = content

    def _run(self, row, limit, draft):
        request, known = row.request, len(row.tokens)
        if request.id in self.failing:
            del self.rows[request.id]
            return Output(request.id, min(limit, known), row.cached_tokens, finish=Finish("error"))
        self._forward(row, (row.tokens + draft)[:limit])
        row.computed = min(limit, known)
        scored = max(min(row.computed, len(request.prompt) - 1) - row.scored, 0) if request.score_prompt else 0
        row.scored += scored
        finish, accepted = self._commit(row, draft) if row.computed == known else (None, 0)
        if finish:
            del self.rows[request.id]
        row.lookahead = self.random.randrange(7) if self.lookahead is None else self.lookahead
        return Output(
            request.id,
            row.computed,
            row.cached_tokens,
            tuple(row.tokens[known:]),
            prompt_logprobs=(Logprobs(0.0, ()),) * scored,
            drafted_by=("lookup",) * len(draft),
            accepted=accepted,
            lookahead=0 if request.max_draft_tokens == 0 else row.lookahead,
            finish=finish,
        )

    def _commit(self, row, draft):
        accepted = 0
        for guess in [*draft, None]:
            row.tokens.append(_draw(row.request, row.tokens) % 2)
            row.computed = len(row.tokens) - 1
            accepted += guess == row.tokens[-1]
            finish = _finish(row.request, row.tokens, self.capacity.max_model_len)
            if finish or guess != row.tokens[-1]:
                break
        return finish, accepted


class CachelessWorker(StrictWorker):
    """For long prompts, since checking every slot takes the square of the context in each step."""

    def _forward(self, row, tokens):
        pass


class Pipeline:
    """A scheduler and a strict worker, with a record of all that passed between them."""

    def __init__(self, capacity, worker=StrictWorker, **worker_options):
        self.scheduler = Scheduler(capacity, clock=lambda: float(self.worker.next_number))
        self.worker = worker(capacity, **worker_options)
        self.in_flight = deque()
        self.steps = []
        self.results = []
        self.outputs = defaultdict(list)

    def send(self):
        while step := self.scheduler.plan():
            self.steps.append(step)
            self.in_flight.append(step)
        assert len(self.in_flight) <= 2
        assert self.in_flight or self.scheduler.idle

    def receive(self):
        self.results.append(self.worker.execute(self.in_flight.popleft()))
        for output in self.scheduler.absorb(self.results[-1]):
            self.outputs[output.request_id].append(output)

    def turn(self, times=1):
        for _ in range(times):
            self.send()
            if self.in_flight:
                self.receive()

    def run(self, *requests):
        for request in requests:
            self.scheduler.add([request])
        for _ in range(10_000):
            if self.scheduler.idle:
                break
            self.turn()
        assert self.scheduler.idle
        assert self.scheduler.load() == (0, 0, 0, self.worker.capacity.blocks)
        assert not self.worker.rows

    def answer(self, request_id):
        return [token for output in self.outputs[request_id] for token in output.tokens]

    def cached_tokens(self, request_id):
        return self.outputs[request_id][0].cached_tokens

    def arrival_order(self):
        return [request.id for step in self.steps for request in step.arrivals]
