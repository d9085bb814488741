"""A recurrent model's states through a step. They are advanced over known tokens only, never over a guess."""

from collections.abc import Sequence

from engine.model.decoder import Decoder
from engine.model.inputs import Replay, Span, StateUse
from engine.worker.turn import Turn


class States:
    def __init__(self, target: Decoder) -> None:
        self._target = target
        self._slots = target.cache.slots

    def attach(self, turns: Sequence[Turn], spans: Sequence[Span]) -> list[Span]:
        """The same spans, which then save the state after their known tokens, and keep their drafts' rows."""
        attached, kept = [], 0
        for turn, span in zip(turns, spans, strict=True):
            generation, known = turn.generation, span.start + len(span.tokens) - len(turn.tree)
            snapshots = (each for each in generation.new_snapshots if span.start < each[0] <= known)
            saves = *snapshots, (known, self._slots.known(generation.seat))
            attached.append(span._replace(state=StateUse(generation.state, saves, kept if turn.tree else None)))
            kept += len(turn.tree)
        return attached

    def commit(self, turns: Sequence[Turn], spans: Sequence[Span]) -> None:
        """Bring each state up to what the step has committed."""
        replays = []
        for turn, span in zip(turns, spans, strict=True):
            assert span.state
            _, turn.generation.state = span.state.saves[-1]
            if span.state.kept_at is not None and turn.kept:
                replays.append(Replay([span.state.kept_at + node for node in turn.kept], turn.generation.state))
        if replays:
            self._target.replay(replays)
