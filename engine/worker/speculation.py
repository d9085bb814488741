"""Speculation as the worker's step sees it: drafts before the forward pass, lessons after it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from engine.config import SpeculativeConfig
from engine.drafting.chain import Chain
from engine.drafting.containment import contained
from engine.drafting.controller import LengthController
from engine.drafting.cost import Work
from engine.drafting.draft import Draft
from engine.drafting.interface import Clock, DraftModel, Labelled
from engine.model.decoder import Span
from engine.protocol import Output
from engine.worker.generation import Generation
from engine.worker.turn import Turn

logger = logging.getLogger("forerun")

_USUAL_LOOKAHEAD = 32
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
        self._chain = Chain(proposers, model, self.controller, clock)
        self._model = model
        self._largest_batch = config.disable_by_batch_size
        self._ceiling = config.num_speculative_tokens if proposers or model else 0
        self.first_lookahead = min(self._ceiling, _USUAL_LOOKAHEAD) if config.adaptive else self._ceiling
        self._drafting: dict[Generation, _Drafting] = {}

    def admit(self, generation: Generation) -> None:
        own = generation.request.max_draft_tokens
        if ceiling := self._ceiling if own is None else min(own, self._ceiling):
            self._drafting[generation] = _Drafting(self._chain.begin(generation), ceiling, self.first_lookahead)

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
            self._chain.end(generation)

    def propose(self, turns: Sequence[Turn], budget: int, prompts_compete: bool) -> None:
        positions = [turn.generation.computed for turn in turns if turn.decodes]
        prompt_rows = sum(turn.prompt_rows for turn in turns)
        self.controller.begin_step(positions, prompt_rows, budget, prompts_compete)
        resting = not self.controller.has_budget or len(turns) > (self._largest_batch or len(turns))
        drafts = []
        for turn in turns:
            if drafting := self._drafting.get(turn.generation):
                drafting.draft.restart(
                    0 if resting or turn.generation.is_dear else min(turn.lookahead, drafting.ceiling)
                )
                turn.drafted_by = drafting.draft.drafted_by
                if drafting.draft.limit > 0:
                    drafts.append(drafting.draft)
        try:
            self._chain.grow(drafts)
        except Exception:
            self._recover(turns)

    def settle(self, generation: Generation, output: Output) -> Output:
        """Learn from what was committed, and add the lookahead that the request could use next."""
        drafting = self._drafting.get(generation)
        if drafting is None:
            return output
        with contained(_LOST_TRACK):
            drafting.draft.learn(output.tokens)
            if self._model:
                self._model.settle(generation)
        if output.finish:
            length = len(generation.tokens) - len(generation.request.prompt)
            self.controller.record_answer(length, output.finish.reason == "stop")
        wanted = max(
            self.first_lookahead, _LOOKAHEAD_GROWTH * len(output.drafted_by), _LOOKAHEAD_RETENTION * drafting.lookahead
        )
        drafting.lookahead = min(wanted, drafting.ceiling)
        return output._replace(lookahead=int(drafting.lookahead))

    def observe(self, turns: Sequence[Turn], spans: Sequence[Span]) -> None:
        """Show the draft model the pass that was just committed. Its time counts as the step's, drafts or none."""
        if self._model:
            with contained(_LOST_TRACK):
                self._model.observe([turn.generation for turn in turns], spans)

    def end_step(self, spans: Sequence[Span], outputs: Sequence[Output], seconds: float, proposing: float) -> None:
        work = Work.of((span.start, len(span.tokens)) for span in spans)
        self.controller.end_step(work, seconds, proposing, sum(len(output.tokens) for output in outputs))

    def _recover(self, turns: Sequence[Turn]) -> None:
        """Whose fault it was is unknown, so all lose this step's draft, and only repeated failures cost more."""
        logger.exception("Drafting failed, so this step runs without drafts.")
        for turn in turns:
            if drafting := self._drafting.get(turn.generation):
                turn.generation.drop_draft()
                turn.drafted_by = ()
                drafting.draft.restart(0)
                drafting.failures += 1
                if drafting.failures == _MOST_FAILURES:
                    drafting.ceiling = 0
                self.restart(turn.generation)
