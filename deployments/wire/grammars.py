"""Sends each grammar over a channel once, so that the requests which share it also share one copy at the other end."""

from dataclasses import replace
from typing import Any

from engine.grammar.cache import SizedCache
from engine.protocol import Grammar, Request

CAPACITY_BYTES = 64 << 20
_FIELDS = ("choices", "arrivals")  # of the messages that hold requests


class KnownGrammars:
    """One end's record of one direction. Both ends see the same grammars in order, so they forget the same ones."""

    def __init__(self) -> None:
        self._cache: SizedCache[Grammar] = SizedCache(CAPACITY_BYTES)

    def exchange(self, message: Any, *, sending: bool) -> Any:
        """On the way out a known grammar loses its text, and on the way in it gets it back."""
        for name in _FIELDS:
            if requests := getattr(message, name, None):
                return message._replace(**{name: tuple(self._exchanged(each, sending) for each in requests)})
        return message

    def _exchanged(self, request: Request, sending: bool) -> Request:
        if (grammar := request.grammar) is None:
            return request
        if known := self._cache.get(grammar.key):
            return replace(request, grammar=Grammar(grammar.key, "") if sending else known)
        self._cache.put(grammar.key, grammar, len(grammar.key) + len(grammar.serialized))
        return request
