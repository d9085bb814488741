"""Grows the drafts of a batch token by token, each from whichever proposer is best placed to continue it."""

import heapq
from collections.abc import Sequence

from engine.drafting.acceptance import Acceptance
from engine.drafting.containment import contained
from engine.drafting.controller import LengthController
from engine.drafting.cost import Work
from engine.drafting.draft import Draft
from engine.drafting.interface import Clock, Context, DraftModel, Labelled

_SMALL_BACKLOG = 8  # rows that a guessing pass takes along at about no cost


class Chain:
    def __init__(
        self, proposers: Sequence[Labelled], model: DraftModel | None, controller: LengthController, clock: Clock
    ) -> None:
        self._model = model
        self._proposers = proposers
        self._controller = controller
        self._clock = clock
        self._acceptance = Acceptance()
        self._catch_up_rows = 0
        self._without_model: set[Draft] = set()  # for the rest of this step

    def begin(self, context: Context) -> Draft:
        guessers = []
        for label, proposer in self._proposers:
            with contained("Request %r goes without %s, which failed to begin.", context.request.id, label):
                if guesser := proposer.begin(context):
                    guessers.append((label, guesser))
        return Draft(context, guessers, Acceptance(self._acceptance))

    def end(self, context: Context) -> None:
        for label, proposer in self._proposers:
            with contained("The proposer %s failed at the end of request %r.", label, context.request.id):
                proposer.end(context)

    def grow(self, drafts: Sequence[Draft]) -> None:
        """Fill drafts that have been restarted with a limit above zero."""
        self._catch_up_rows = self._controller.catch_up_rows
        self._without_model.clear()
        for draft in drafts:
            draft.gather()
        if self._model and self._controller.model_rests:
            self._probe(self._model, drafts)
        waiting = self._take_offers(drafts)
        while self._model and waiting:
            waiting = self._take_offers(self._consult(self._model, waiting))

    def _take_offers(self, drafts: Sequence[Draft]) -> list[Draft]:
        """Give row after row to the draft that gains most from it. Returns the drafts that wait for the model."""
        waiting: list[Draft] = []
        queue: list[tuple[float, int]] = []

        def line_up(index: int) -> None:
            draft = drafts[index]
            if self._model and draft not in self._without_model and self._controller.prefers_model(draft):
                waiting.append(draft)
            elif draft.offer:
                heapq.heappush(queue, (-draft.reach * draft.offer.chance, index))

        for index in range(len(drafts)):
            line_up(index)
        while queue:
            _, index = heapq.heappop(queue)
            if self._extend(drafts[index]):
                line_up(index)
        return waiting

    def _extend(self, draft: Draft) -> bool:
        """Take the draft's offer if it pays. Returns whether the draft can grow further."""
        offer = draft.offer
        # An end token needs no row of its own: the row before it yields it.
        if not offer or draft.context.ends_with(offer.token) or not self._controller.buy_row(draft, offer.chance):
            return False
        draft.take(offer)
        if draft.length == draft.limit:
            return False
        draft.gather()
        return True

    def _consult(self, model: DraftModel, waiting: list[Draft]) -> list[Draft]:
        """Run one pass of the model if it pays. Returns the drafts that can grow further."""
        asking = [draft for draft in waiting if self._caught_up(model, draft)]
        if not asking or not self._controller.buy_model_pass(asking):
            asking = []
        left_out = [draft for draft in waiting if draft not in asking]
        self._without_model.update(left_out)
        self._ask(model, asking)
        asking.sort(key=lambda draft: -draft.reach * draft.offer.chance if draft.offer else 0.0)
        return [draft for draft in asking if self._extend(draft)] + left_out

    def _caught_up(self, model: DraftModel, draft: Draft) -> bool:
        backlog = model.backlog(draft.context)
        if backlog is None:
            return False
        if model.recurrent:
            return self._retrace(model, draft, backlog)
        if backlog <= _SMALL_BACKLOG:
            return True
        return self._controller.worth_catching_up(draft, backlog) and self._catch_up(model, draft, backlog)

    def _catch_up(self, model: DraftModel, draft: Draft, backlog: int) -> bool:
        """Returns whether the model can now guess."""
        count = min(backlog - 1, self._catch_up_rows)
        if not count:
            return False
        self._catch_up_rows -= count
        self._read(model, draft, backlog, count)
        return backlog - count <= _SMALL_BACKLOG

    def _retrace(self, model: DraftModel, draft: Draft, backlog: int) -> bool:
        """Take a recurrent model through the free proposers' tokens, if that pays. Returns whether it can guess."""
        if backlog > 1 and not self._controller.buy_retracing(draft, backlog - 1):
            return False
        for left in range(backlog, 1, -1):
            self._read(model, draft, left, 1)
        return True

    def _read(self, model: DraftModel, draft: Draft, backlog: int, count: int) -> None:
        started = self._clock()
        model.catch_up(draft.context, count)
        self._controller.record_model_pass(Work.of([(draft.position - backlog, count)]), self._clock() - started)

    def _ask(self, model: DraftModel, drafts: Sequence[Draft]) -> None:
        if not drafts:
            return
        backlogs = [model.backlog(draft.context) or 0 for draft in drafts]
        work = Work.of((draft.position - backlog, backlog) for draft, backlog in zip(drafts, backlogs, strict=True))
        started = self._clock()
        guesses = model.guess([draft.context for draft in drafts])
        self._controller.record_model_pass(work, self._clock() - started)
        for draft, guess in zip(drafts, guesses, strict=True):
            if guess:
                draft.hear_model(guess)

    def _probe(self, model: DraftModel, drafts: Sequence[Draft]) -> None:
        """Let a resting model guess once, where that costs least."""
        candidates = [(backlog, draft) for draft in drafts if (backlog := model.backlog(draft.context))]
        if not candidates:
            return
        backlog, draft = min(candidates, key=lambda candidate: candidate[0])
        if self._controller.buy_model_probe(draft, backlog):
            self._without_model.add(draft)
            if backlog <= _SMALL_BACKLOG or self._catch_up(model, draft, backlog):
                self._ask(model, [draft])
