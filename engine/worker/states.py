"""A recurrent model's states through a step. They are advanced over known tokens only, never over a guess."""

from collections.abc import Sequence

from engine.model.decoder import Decoder
from engine.model.inputs import Replay, Span, StateUse
from engine.worker.generation import Generation


class States:
    def __init__(self, target: Decoder) -> None:
        self._target = target
        self._slots = target.cache.slots

    def attach(self, generations: Sequence[Generation], spans: Sequence[Span]) -> list[Span]:
        """The same spans, which then save the state after their known tokens, and keep their drafts' rows."""
        attached, kept = [], 0
        for generation, span in zip(generations, spans, strict=True):
            known = span.start + len(span.tokens) - len(generation.draft)
            snapshots = (each for each in generation.new_snapshots if span.start < each[0] <= known)
            saves = *snapshots, (known, self._slots.known(generation.seat))
            attached.append(span._replace(state=StateUse(generation.state, saves, kept if generation.draft else None)))
            kept += len(generation.draft)
        return attached

    def commit(self, generations: Sequence[Generation], spans: Sequence[Span]) -> None:
        """Bring each state up to what the step has committed."""
        replays = []
        for generation, span in zip(generations, spans, strict=True):
            assert span.state
            saved, generation.state = span.state.saves[-1]
            if span.state.kept_at is not None and generation.computed > saved:
                replays.append(Replay(span.state.kept_at, generation.computed - saved, generation.state))
        if replays:
            self._target.replay(replays)
