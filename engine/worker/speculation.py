"""Speculation as the worker's step sees it: drafts before the forward pass, lessons after it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from engine.config import SpeculativeConfig
from engine.drafting.consulting import Consultant
from engine.drafting.containment import contained
from engine.drafting.controller import Guessing, LengthController
from engine.drafting.cost import Work
from engine.drafting.draft import Draft
from engine.drafting.grower import Grower
from engine.drafting.interface import RANKED_TOKENS, Clock, Computed, DraftModel, Labelled, Learner, Ranking
from engine.drafting.pauses import Pause, Pauses
from engine.drafting.registry import MODEL_LABEL
from engine.drafting.tree import Tree
from engine.model.decoder import Span
from engine.protocol import Finish, Output
from engine.worker.generation import Generation
from engine.worker.turn import Turn
from forerun_kernels.sampling import Sampled

logger = logging.getLogger("forerun")

_USUAL_TREE = 63  # nodes at most, unless drafts may be deeper
_USUAL_LOOKAHEAD = 32
_MODEL_SLOTS = 3  # for each node of a tree, since a draft model also reads nodes that are then displaced
_LOOKAHEAD_GROWTH = 4  # times the last draft: a wish takes two steps to be granted
_LOOKAHEAD_RETENTION = 0.9
_GRACE_STEPS = 4  # from the start of a text that was foretold, and after free guesses gave several tokens
_MOST_FAILURES = 3
_LOST_TRACK = "A proposer failed to follow a step, so its guesses may be poor."


@dataclass
class _Drafting:
    draft: Draft
    ceiling: int
    least_lookahead: int
    lookahead: float
    grace: int  # steps in which it guesses even if the batch pauses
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
        wait: Callable[[], None] = lambda: None,
    ) -> None:
        """`wait` returns once the draft model's passes have ended."""
        self.controller = LengthController(config.adaptive, experts)
        consultant = Consultant(model, self.controller, clock, wait) if model else None
        self._grower = Grower(proposers, consultant, self.controller, config.branches)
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
        self._guessing = 0  # requests, in this step
        self._guess_seconds = 0.0  # that their roots take, to guess at and to learn from
        self._free_share = 0.0

    def admit(self, generation: Generation) -> None:
        own = generation.request.max_draft_tokens
        if ceiling := self._ceiling if own is None else min(own, self._ceiling):
            least = min(self.first_lookahead, self._slots(ceiling))
            grace = _GRACE_STEPS if generation.request.prediction or generation.has_grammar else 0
            self._drafting[generation] = _Drafting(self._grower.begin(generation), ceiling, least, least, grace)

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
        if not self._ceiling:
            return
        positions = [turn.generation.computed for turn in turns if turn.decodes]
        prompt_rows = sum(turn.prompt_rows for turn in turns)
        self.controller.begin_step(positions, prompt_rows, budget, prompts_compete)
        may_guess, crowded = self.controller.may_guess, len(turns) > (self._largest_batch or len(turns))
        resting = crowded or not self.controller.has_budget
        drafts: dict[Turn, Draft] = {}
        started = self._clock()
        for turn in () if resting else turns:
            drafting = self._drafting.get(turn.generation)
            if drafting and (may_guess or drafting.grace or self._model) and not turn.generation.is_dear:
                depth = min(turn.most_depth, drafting.ceiling)
                nodes = min(turn.lookahead, self._tree_rows or depth)
                guesses = (may_guess or drafting.grace > 0) and self._pauses.is_over(drafting.pause)
                drafting.draft.restart(depth, nodes, guesses)
                if drafting.draft.most_depth > 0 and (drafting.draft.guesses or self._model):
                    drafts[turn] = drafting.draft
        self._drafted, self._guessing = {}, sum(draft.guesses for draft in drafts.values())
        self._guess_seconds = self._free_share = 0.0
        try:
            self._grower.plant(list(drafts.values()))
            self._guess_seconds = self._clock() - started if self._guessing else 0.0
            self._grower.grow(list(drafts.values()))
            trees = [draft.finish() for draft in drafts.values()]
        except Exception:
            self._recover(turns)
            return
        for (turn, draft), tree in zip(drafts.items(), trees, strict=True):
            teaches = self._learners and (draft.guesses or (may_guess and tree))
            turn.tree, turn.ranked = tree, RANKED_TOKENS if teaches else 0
            self._drafted[self._drafting[turn.generation].pause] = bool(tree)
        free = sum(node.reach for tree in trees for node in tree.nodes if node.proposer != MODEL_LABEL)
        self._free_share = free and free / sum(node.reach for tree in trees for node in tree.nodes)

    def meanwhile(self) -> None:
        """Uses the time in which a device runs the target's pass."""
        with contained(_LOST_TRACK):
            for drafting in self._drafting.values():
                for indexer in drafting.draft.indexers:
                    indexer.update_index()

    def study(self, turns: Sequence[Turn], spans: Sequence[Span], sampled: Sequence[Sampled]) -> float:
        """Show the proposers that learn what the target made of each row. Returns the seconds that this took."""
        if not (self._drafted and any(turn.ranked for turn in turns)):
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
        self._guess_seconds += seconds * min(1.0, self._guessing / len(rankings))
        return seconds

    def settle(self, generation: Generation, tokens: Sequence[int], finish: Finish | None, tree: Tree) -> int:
        """Learn from what was committed. Returns the lookahead that the request could use next."""
        drafting = self._drafting.get(generation)
        if drafting is None:
            return 0
        if drafting.draft.root.guessed is not None:
            with contained(_LOST_TRACK):
                drafting.draft.learn(tokens)
            copies = len(tokens) > 2 and tree.nodes[0].proposer != MODEL_LABEL
            drafting.grace = _GRACE_STEPS if copies else max(0, drafting.grace - 1)
        if finish:
            length = len(generation.tokens) - len(generation.request.prompt)
            self.controller.record_answer(length, finish.reason == "stop")
        if tree.nodes or drafting.lookahead != drafting.least_lookahead:
            wanted = max(
                drafting.least_lookahead,
                _LOOKAHEAD_GROWTH * tree.depth,
                (_MODEL_SLOTS if self._model else 2) * len(tree),
                _LOOKAHEAD_RETENTION * drafting.lookahead,
            )
            drafting.lookahead = min(wanted, self._slots(drafting.ceiling))
        return int(drafting.lookahead)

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
        if not self._ceiling:
            return
        work = Work.of([(span.start, len(span.tokens)) for span in spans])
        committed = sum([len(output.tokens) for output in outputs])
        if self.controller.may_guess:
            priced = self.controller.adaptive and seconds > 0 and self._guessing
            share = self._guess_seconds / self._guessing * len(self._drafting) / seconds if priced else 0.0
            self._pauses.end_step(self._drafted, share)
        self.controller.end_step(work, seconds, proposing, committed, Guessing(self._guess_seconds, self._free_share))
        if self.controller.pause_fails:
            for drafting in self._drafting.values():
                drafting.grace = 0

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
                    drafting.ceiling = drafting.least_lookahead = 0
                self.restart(turn.generation)
