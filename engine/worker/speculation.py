"""Speculation as the worker's step sees it: drafts before the forward pass, lessons after it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from engine.config import SpeculativeConfig
from engine.drafting.containment import contained
from engine.drafting.controller import LengthController
from engine.drafting.cost import Work
from engine.drafting.draft import Draft
from engine.drafting.grower import Grower
from engine.drafting.interface import RANKED_TOKENS, Clock, Computed, DraftModel, Labelled, Learner, Ranking
from engine.drafting.pauses import Pause, Pauses
from engine.model.decoder import Span
from engine.protocol import Output
from engine.worker.generation import Generation
from engine.worker.turn import Turn
from forerun_kernels.sampling import Sampled

logger = logging.getLogger("forerun")

_USUAL_TREE = 63  # nodes at most, unless drafts may be deeper
_USUAL_LOOKAHEAD = 32
_MODEL_SLOTS = 3  # for each node of a tree, since a draft model also reads nodes that are then displaced
_LOOKAHEAD_GROWTH = 4  # times the last draft: a wish takes two steps to be granted
_LOOKAHEAD_RETENTION = 0.9
_MOST_FAILURES = 3
_LOST_TRACK = "A proposer failed to follow a step, so its guesses may be poor."


@dataclass
class _Drafting:
    draft: Draft
    ceiling: int
    lookahead: float
    failures: int = 0
    pause: Pause = field(default_factory=Pause)


class Speculation:
    def __init__(
        self,
        config: SpeculativeConfig,
        proposers: Sequence[Labelled],
        model: DraftModel | None,
        clock: Clock,
        experts: bool = False,
    ) -> None:
        self.controller = LengthController(config.adaptive, experts)
        self._grower = Grower(proposers, model, self.controller, clock, config.branches)
        self._learners = [proposer for _, proposer in proposers if isinstance(proposer, Learner)]
        self._model = model
        self._clock = clock
        self._largest_batch = config.disable_by_batch_size
        self._ceiling = config.num_speculative_tokens if proposers or model else 0
        self._tree_rows = (config.tree_rows or max(self._ceiling, _USUAL_TREE)) if config.branches else 0
        slots = self._slots(self._ceiling)
        self.first_lookahead = min(slots, _USUAL_LOOKAHEAD) if config.adaptive else slots
        self._drafting: dict[Generation, _Drafting] = {}
        self._pauses = Pauses()
        self._drafted: dict[Pause, bool] = {}  # in this step
        self._guess_seconds = 0.0  # that one request's root takes in this step, to guess at and to learn from

    def admit(self, generation: Generation) -> None:
        own = generation.request.max_draft_tokens
        if ceiling := self._ceiling if own is None else min(own, self._ceiling):
            self._drafting[generation] = _Drafting(self._grower.begin(generation), ceiling, self.first_lookahead)

    def restart(self, generation: Generation) -> None:
        if self._model:
            with contained(_LOST_TRACK):
                self._model.forget(generation)

    def blocks_reused(self, blocks: Sequence[int]) -> None:
        if self._model:
            with contained(_LOST_TRACK):
                self._model.blocks_reused(blocks)

    def release(self, generation: Generation) -> None:
        self.restart(generation)
        if self._drafting.pop(generation, None):
            self._grower.end(generation)

    def propose(self, turns: Sequence[Turn], budget: int, prompts_compete: bool) -> None:
        positions = [turn.generation.computed for turn in turns if turn.decodes]
        prompt_rows = sum(turn.prompt_rows for turn in turns)
        self.controller.begin_step(positions, prompt_rows, budget, prompts_compete)
        resting = not self.controller.has_budget or len(turns) > (self._largest_batch or len(turns))
        drafts: dict[Turn, Draft] = {}
        for turn in () if resting else turns:
            if (drafting := self._drafting.get(turn.generation)) and not turn.generation.is_dear:
                depth = min(turn.most_depth, drafting.ceiling)
                nodes = min(turn.lookahead, self._tree_rows or depth)
                drafting.draft.restart(depth, nodes, self._pauses.is_over(drafting.pause))
                if drafting.draft.most_depth > 0 and (drafting.draft.guesses or self._model):
                    drafts[turn] = drafting.draft
        self._drafted = {}
        try:
            guessing = sum(draft.guesses for draft in drafts.values())
            self._guess_seconds = self._grower.plant(list(drafts.values())) / max(1, guessing)
            self._grower.grow(list(drafts.values()))
            trees = [draft.finish() for draft in drafts.values()]
        except Exception:
            self._recover(turns)
            return
        for (turn, draft), tree in zip(drafts.items(), trees, strict=True):
            turn.tree, turn.ranked = tree, RANKED_TOKENS if self._learners and (draft.guesses or tree) else 0
            self._drafted[self._drafting[turn.generation].pause] = bool(tree)

    def study(self, turns: Sequence[Turn], spans: Sequence[Span], sampled: Sequence[Sampled]) -> float:
        """Show the proposers that learn what the target made of each row. Returns the seconds that this took."""
        if not any(turn.ranked for turn in turns):
            return 0.0
        started, rankings, end = self._clock(), [], 0
        for turn, span in zip(turns, spans, strict=True):
            start, end = end, end + span.logits
            if turn.ranked:
                paths = (), *(node.path for node in turn.tree.nodes)
                rankings += [
                    Ranking(turn.generation, path, row.top) for path, row in zip(paths, sampled[start:end], strict=True)
                ]
        for learner in self._learners:
            with contained(_LOST_TRACK):
                learner.learn(rankings)
        seconds = self._clock() - started
        self._guess_seconds += seconds / len(rankings)
        return seconds

    def settle(self, generation: Generation, output: Output) -> Output:
        """Learn from what was committed, and add the lookahead that the request could use next."""
        drafting = self._drafting.get(generation)
        if drafting is None:
            return output
        with contained(_LOST_TRACK):
            drafting.draft.learn(output.tokens)
        if output.finish:
            length = len(generation.tokens) - len(generation.request.prompt)
            self.controller.record_answer(length, output.finish.reason == "stop")
        wanted = max(
            self.first_lookahead,
            _LOOKAHEAD_GROWTH * len(output.drafted_by),
            (_MODEL_SLOTS if self._model else 2) * output.draft_rows,
            _LOOKAHEAD_RETENTION * drafting.lookahead,
        )
        drafting.lookahead = min(wanted, self._slots(drafting.ceiling))
        return output._replace(lookahead=int(drafting.lookahead))

    def observe(self, turns: Sequence[Turn], spans: Sequence[Span]) -> None:
        """Show the draft model the pass that was just committed. Its time counts as the step's, drafts or none."""
        if self._model:
            firsts = accumulate((len(span.tokens) for span in spans), initial=0)
            with contained(_LOST_TRACK):
                self._model.observe(
                    [
                        Computed(turn.generation, turn.start, turn.computed_rows(first))
                        for turn, first in zip(turns, firsts, strict=False)
                    ]
                )

    def end_step(self, spans: Sequence[Span], outputs: Sequence[Output], seconds: float, proposing: float) -> None:
        work = Work.of((span.start, len(span.tokens)) for span in spans)
        self.controller.end_step(work, seconds, proposing, sum(len(output.tokens) for output in outputs))
        priced = self.controller.adaptive and seconds > 0
        self._pauses.end_step(self._drafted, self._guess_seconds * len(self._drafting) / seconds if priced else 0.0)

    def _slots(self, ceiling: int) -> int:
        """The most that a draft of this depth can use."""
        if not ceiling or not self._tree_rows:
            return ceiling
        return self._tree_rows * (_MODEL_SLOTS if self._model else 1)

    def _recover(self, turns: Sequence[Turn]) -> None:
        """Whose fault it was is unknown, so all lose this step's draft, and only repeated failures cost more."""
        logger.exception("Drafting failed, so this step runs without drafts.")
        for turn in turns:
            if drafting := self._drafting.get(turn.generation):
                turn.generation.seek(())
                drafting.draft.restart(0, 0)
                drafting.failures += 1
                if drafting.failures == _MOST_FAILURES:
                    drafting.ceiling = 0
                self.restart(turn.generation)
