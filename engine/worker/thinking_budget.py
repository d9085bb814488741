"""Ends a reply's thinking when its budget is spent. It reads bytes, since a mark can be tokenized in many ways."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from engine.protocol import ThinkingBudget

if TYPE_CHECKING:
    from engine.vocabulary import Vocabulary


class _Place(NamedTuple):
    tail: bytes  # of the text, which may begin the next mark
    spent: int | None  # None before the opening mark


class ThinkingMeter:
    def __init__(self, budget: ThinkingBudget, vocabulary: Vocabulary, prompt_length: int) -> None:
        self._budget = budget.tokens
        self._opening, self._closing = budget.opening.encode(), budget.closing.encode()
        self._vocabulary = vocabulary
        self._read = prompt_length
        self._place: _Place | None = _Place(b"", None if budget.opening else 0)  # None once no thinking can come

    def forced(self, tokens: Sequence[int], draft: Sequence[int]) -> int | None:
        """The token that must follow the committed tokens and the draft, if there is one."""
        self._place, self._read = self._after(self._place, tokens[self._read :]), len(tokens)
        if self._place is None or (self._place.spent or 0) + len(draft) < self._budget:
            return None
        place = self._after(self._place, draft)
        if place is None or place.spent is None or place.spent < self._budget:
            return None
        written = next(
            size for size in reversed(range(len(self._closing))) if place.tail.endswith(self._closing[:size])
        )
        return self._vocabulary.encode(self._closing[written:].decode(errors="ignore"))[0]

    def _after(self, place: _Place | None, tokens: Iterable[int]) -> _Place | None:
        for token in tokens:
            if place is None:
                break
            place = self._next(place.tail + self._vocabulary.token_bytes[token], place.spent)
        return place

    def _next(self, text: bytes, spent: int | None) -> _Place | None:
        if spent is not None:
            return None if self._closing in text else _Place(text[-len(self._closing) :], spent + 1)
        if text.startswith(self._opening):  # at the very start, or the router takes it for content
            return self._next(text.removeprefix(self._opening), -1)  # the mark's own token is free
        return _Place(text, None) if self._opening.startswith(text) else None
