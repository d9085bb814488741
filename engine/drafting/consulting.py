"""Where and when the draft model is asked, and how it catches up on a request's tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.drafting.controller import LengthController
from engine.drafting.cost import Work
from engine.drafting.draft import Draft
from engine.drafting.interface import Clock, DraftModel, Path, Question, Reading
from engine.drafting.tree import Node

_SMALL_BACKLOG = 8  # rows that a guessing pass takes along at about no cost
# Below a node where the model has yet to speak, free guesses are followed while they are this likely.
_LEAST_LEAD = {Reading.TREE: 0.15, Reading.LEVEL: 0.6, Reading.BLOCK: 0.6, Reading.CHAIN: 0.6}
_ASKED_AT_ROOT = Reading.BLOCK, Reading.CHAIN


class _Wish(NamedTuple):
    """One draft's part of a pass."""

    draft: Draft
    nodes: list[Node]
    rows: int  # beside the backlog
    gain: float = 0.0  # in tokens
    passes: int = 1


class Consultant:
    def __init__(self, model: DraftModel, controller: LengthController, clock: Clock, wait: Callable[[], None]) -> None:
        self.least_lead = _LEAST_LEAD[model.reading]
        self._model = model
        self._controller = controller
        self._clock = clock
        self._wait = wait
        self._catch_up_rows = 0
        self._catching_up: list[tuple[int, int]] = []  # passes that have yet to be timed
        self._catching_up_since = 0.0
        self._left_out: set[Draft] = set()  # for the rest of this step
        self._asked = False  # in this step

    def begin_step(self, drafts: Sequence[Draft]) -> None:
        self._catch_up_rows = self._controller.catch_up_rows
        self._left_out.clear()
        self._catching_up.clear()
        self._asked = False
        if self._controller.model_rests:
            self._probe(drafts)

    def consult(self, drafts: Sequence[Draft]) -> bool:
        """Run one pass, if it pays. Chains are drafted once a step."""
        if self._asked and self._model.reading is Reading.CHAIN:
            return False
        wishes = [wish for draft in drafts if draft not in self._left_out and (wish := self._wish(draft))]
        wishes = [wish for wish in wishes if self._caught_up(wish.draft)]
        self._time_catching_up()
        if not wishes:
            return False
        work = Work.of((wish.draft.position, max(1, wish.rows)) for wish in wishes)
        if not self._controller.buy_model_passes(work, max(w.passes for w in wishes), sum(w.gain for w in wishes)):
            return False
        self._ask(wishes)
        return True

    def hear_block(self, draft: Draft, node: Node) -> None:
        """Take what a model that has drafted a whole block or chain says after this node."""
        if self._model.reading in _ASKED_AT_ROOT and draft.root.heard and node.row and not node.heard:
            (guesses,) = self._model.guess([Question(draft.context, node.path, node.row)])
            draft.hear_model(node, guesses, self._controller.least_reach)

    def _wish(self, draft: Draft) -> _Wish | None:
        model, controller, reading = self._model, self._controller, self._model.reading
        prices = controller.prices(draft, pass_a_level=reading is not Reading.BLOCK)
        wanted: dict[Path, Node] = {}
        below: set[Path] = set()  # the wanted nodes and their descendants
        total, rows, passes = 0.0, 0, 1
        for node in (draft.root,) if reading in _ASKED_AT_ROOT else (draft.root, *draft.chosen):
            if follows := node.path[:-1] in below:
                below.add(node.path)
            if node.heard or node.guessed is None or (follows and reading is not Reading.TREE):
                continue
            gain = controller.model_gain(draft, node, prices)
            if gain <= prices.model_row or (unread := model.unread(draft.context, node.path)) is None:
                continue
            if follows:  # on a free guess, which saves a pass if the model agrees with it
                if node.lead * prices.model_pass < prices.model_row:
                    continue
                rows += 1
            else:
                further = max(0, unread - 1)
                gain -= further * (prices.model_pass if reading is Reading.LEVEL else prices.model_row)
                if gain <= prices.model_row:
                    continue
                passes = max(passes, unread) if reading is Reading.LEVEL else 1
                total, rows = total + gain, rows + (1 if reading is Reading.LEVEL else max(1, unread))
            wanted[node.path] = node
            below.add(node.path)
        if wanted and reading is Reading.CHAIN:
            passes = controller.chain_depth(draft, prices)
            while passes > 1 and model.unread(draft.context, (0,) * (passes - 1)) is None:
                passes -= 1
        return _Wish(draft, list(wanted.values()), rows, total, passes) if wanted else None

    def _caught_up(self, draft: Draft) -> bool:
        backlog = self._model.backlog(draft.context)
        if backlog is not None and (
            backlog <= _SMALL_BACKLOG
            or (self._controller.worth_catching_up(draft, backlog) and self._catch_up(draft, backlog))
        ):
            return True
        self._left_out.add(draft)
        return False

    def _catch_up(self, draft: Draft, backlog: int) -> bool:
        """Returns whether the model can now guess."""
        count = min(backlog - 1, self._catch_up_rows)
        if not count:
            return False
        self._catch_up_rows -= count
        if not self._catching_up:
            self._catching_up_since = self._clock()
        self._model.catch_up(draft.context, count)
        self._catching_up.append((draft.position - backlog, count))
        return backlog - count <= _SMALL_BACKLOG

    def _time_catching_up(self) -> None:
        """With one wait for all passes. Without any, their time would be taken for the next one's."""
        if passes := len(self._catching_up):
            self._wait()
            mean = Work(*(total // passes for total in Work.of(self._catching_up)))
            self._controller.record_model_passes(mean, self._clock() - self._catching_up_since, passes)
            self._catching_up.clear()

    def _ask(self, wishes: Sequence[_Wish]) -> None:
        spans = []
        for draft, _, rows, *_ in wishes:
            backlog = self._model.backlog(draft.context) or 0
            spans.append((draft.position - backlog, max(0, backlog - 1) + rows))
        asked = [(wish.draft, node, wish.passes) for wish in wishes for node in wish.nodes]
        questions = [Question(draft.context, node.path, node.row, depth) for draft, node, depth in asked if node.row]
        self._asked, started = True, self._clock()
        answers = self._model.guess(questions)
        self._controller.record_model_passes(Work.of(spans), self._clock() - started, max(w.passes for w in wishes))
        for (draft, node, _), guesses in zip(asked, answers, strict=True):
            draft.hear_model(node, guesses, self._controller.least_reach if node.path else 0.0)

    def _probe(self, drafts: Sequence[Draft]) -> None:
        """Let a resting model guess once, where that costs least."""
        candidates = [(backlog, draft) for draft in drafts if (backlog := self._model.backlog(draft.context))]
        if not candidates:
            return
        backlog, draft = min(candidates, key=lambda candidate: candidate[0])
        if self._controller.buy_model_probe(draft, backlog):
            self._left_out.add(draft)
            is_ready = backlog <= _SMALL_BACKLOG or self._catch_up(draft, backlog)
            self._time_catching_up()
            if is_ready:
                self._ask([_Wish(draft, [draft.root], self._model.unread(draft.context, ()) or 1)])
