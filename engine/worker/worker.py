"""The worker's step: propose, forward, mask, sample, commit."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from engine.drafting.interface import Clock
from engine.errors import GrammarFailed
from engine.model.decoder import Decoder, Span
from engine.model.inputs import KEPT_ROWS
from engine.protocol import Capacity, Grammar, Output, Phases, Request, Step, StepResult, Stopping
from engine.worker.generation import Generation, Language
from engine.worker.speculation import Speculation
from engine.worker.states import States
from engine.worker.turn import Turn, failure, waiting
from forerun_kernels.protocol import Kernels
from forerun_kernels.sampling import Sampled, SampleRow, SampleRule

if TYPE_CHECKING:
    from engine.grammar.matcher import Matcher

logger = logging.getLogger("forerun")

_PATIENCE = 0.005  # seconds that one step waits for all grammars together
_PATIENCE_ALONE = 0.05  # when only a request that has yet to arrive could be waiting


class Worker:
    """Holds each running request's tokens. What goes wrong in one request's own state fails that request alone."""

    def __init__(
        self,
        capacity: Capacity,
        language: Language,
        kernels: Kernels[Any, Any],
        target: Decoder,
        speculation: Speculation,
        new_matcher: Callable[[Grammar, Sequence[int], Stopping], Matcher],
        clock: Clock,
    ) -> None:
        self.capacity = capacity
        self._language = language
        self._kernels = kernels
        self._target = target
        self._states = None if capacity.snapshots is None else States(target)
        self._speculation = speculation
        self._new_matcher = new_matcher
        self._clock = clock
        self._generations: dict[str, Generation] = {}
        self._notices: list[Output] = []  # of requests that failed or had no rows
        self._patience = 0.0
        self._idle_since: float | None = None

    def execute(self, step: Step) -> StepResult:
        wait = 0.0 if self._idle_since is None else self._clock() - self._idle_since
        turns = self._apply(step)
        outputs, rows, seconds = self._run(turns, step) if turns else ([], 0, Phases())
        outputs, self._notices = outputs + self._notices, []
        self._idle_since = self._clock() if self._generations else None
        speedup = self._speculation.controller.speedup
        return StepResult(step.number, tuple(outputs), rows, seconds._replace(wait=wait), speedup)

    def _run(self, turns: list[Turn], step: Step) -> tuple[list[Output], int, Phases]:
        started = self._clock()
        budget = min(step.draft_budget, KEPT_ROWS) if self._states else step.draft_budget
        self._speculation.propose(turns, budget, step.prompts_compete)
        spans = [turn.span() for turn in turns]
        if self._states:
            spans = self._states.attach(turns, spans)
        proposed = self._clock()
        logits = self._target.forward(spans)
        if self._kernels.platform.asynchronous:
            self._speculation.meanwhile()
        forwarded = self._clock()
        rows_run = sum(len(span.tokens) for span in spans)
        rows = [row for turn, span in zip(turns, spans, strict=True) for row in self._sample_rows(turn, span)]
        masked = self._clock()
        sampled = self._sample(logits, rows)
        studying = self._speculation.study(turns, spans, sampled)
        outputs = self._commit(turns, spans, logits, sampled)
        if moves := [move for turn in turns if turn.kept and (move := turn.move())]:
            self._target.move(moves)
        if self._states:
            self._states.commit(turns, spans)
        self._speculation.observe(turns, spans)
        ended = self._clock()
        self._speculation.end_step(spans, outputs, ended - started, proposed - started + studying)
        seconds = Phases(proposed - started, masked - forwarded, forwarded - proposed, ended - masked)
        return outputs, rows_run, seconds

    def _apply(self, step: Step) -> list[Turn]:
        for request_id in step.departures:
            self._release(request_id)
        fresh = {request.id for request in step.arrivals}
        for request in step.arrivals:
            self._admit(request)
        self._patience = _PATIENCE if len(self._generations) > 1 else _PATIENCE_ALONE
        for start in step.starts:
            if generation := self._generations.get(start.request_id):
                generation.start(start, self.capacity.block_size)
                if start.request_id in fresh:
                    generation.cached_tokens = generation.computed
                self._speculation.restart(generation)
        granted = []
        for request_id, limit, kept_blocks, new_blocks in step.grants:
            if generation := self._generations.get(request_id):
                if kept_blocks < len(generation.blocks):
                    generation.blocks = generation.blocks[:kept_blocks]
                if new_blocks:
                    generation.blocks = np.concatenate([generation.blocks, new_blocks], dtype=np.int32)
                    self._speculation.blocks_reused(new_blocks)
                if limit > generation.computed:
                    granted.append((generation, limit))
        return self._turns(granted, fresh)

    def _turns(self, granted: Sequence[tuple[Generation, int]], fresh: Collection[str]) -> list[Turn]:
        """A request whose grammar is busy computes all but its last token, and then sits out."""
        turns: list[Turn] = []
        patience = _countdown(self._patience)
        for generation, limit in sorted(granted, key=lambda grant: grant[0].has_grammar and grant[0].is_busy):
            try:
                if self._states and generation.held:
                    turn = Turn(generation, len(generation.tokens))
                    self._notices.append(self._settle(turn, [generation.held], patience))
                    continue
                if generation.has_grammar and not generation.ready(
                    patience() if not turns or generation.request.id in fresh else 0.0
                ):
                    limit = min(limit, len(generation.tokens) - 1)
            except Exception as error:
                self._fail(generation.request, error)
                continue
            if limit > generation.computed:
                turns.append(Turn(generation, limit))
            else:
                self._notices.append(waiting(generation))
        return turns

    def _admit(self, request: Request) -> None:
        try:
            if not 0 <= min(request.prompt) <= max(request.prompt) < self._language.vocab:
                raise ValueError(f"the prompt has token ids outside 0 to {self._language.vocab - 1}")
            matcher = (
                self._new_matcher(request.grammar, request.generated, request.stopping) if request.grammar else None
            )
            generation = self._generations[request.id] = Generation(request, self._language, matcher)
            self._speculation.admit(generation)
        except Exception as error:
            self._fail(request, error)

    def _sample_rows(self, turn: Turn, span: Span) -> list[SampleRow]:
        try:
            turn.prepare_rows()
        except Exception as error:
            self._fail(turn.generation.request, error)
            return [SampleRow(SampleRule(self._language.vocab), 0, given=0)] * span.logits  # keeps the rest in line
        return turn.rows

    def _sample(self, logits: Tensor, rows: Sequence[SampleRow]) -> list[Sampled]:
        if rows:
            return self._kernels.sample(logits, rows)
        self._kernels.platform.synchronize()  # or this pass's time would be taken for the next one's
        return []

    def _commit(
        self, turns: Sequence[Turn], spans: Sequence[Span], logits: Tensor, sampled: Sequence[Sampled]
    ) -> list[Output]:
        outputs, end = [], 0
        patience = _countdown(self._patience)
        for turn, span in zip(turns, spans, strict=True):
            start, end = end, end + span.logits
            request = turn.generation.request
            if request.id not in self._generations:
                continue
            try:
                own = turn.trimmed(sampled[start:end]) if turn.ranked else sampled[start:end]
                if own and turn.wants_details:
                    own = turn.detailed(logits[start:end], own)
                outputs.append(self._settle(turn, own, patience))
            except Exception as error:
                self._fail(request, error)
        return outputs

    def _settle(self, turn: Turn, sampled: Sequence[Sampled], patience: Callable[[], float]) -> Output:
        output = turn.commit(sampled, patience, self._speculation.settle)
        if output.finish:
            self._release(output.request_id)
        return output

    def _fail(self, request: Request, error: Exception) -> None:
        name = request.public_id or request.id
        if isinstance(error, GrammarFailed):  # the client's fault
            logger.warning("Request %r failed. %s", name, error)
        else:
            logger.error("Request %r failed.", name, exc_info=error)
        self._notices.append(failure(request.id, error))
        self._release(request.id)

    def _release(self, request_id: str) -> None:
        if generation := self._generations.pop(request_id, None):
            self._speculation.release(generation)


def _countdown(seconds: float) -> Callable[[], float]:
    deadline = time.monotonic() + seconds
    return lambda: deadline - time.monotonic()
