"""Turns one answer's tokens into text, piece by piece, without ever having to take a piece back."""

import codecs
from bisect import bisect_left
from collections.abc import Iterable

from engine.protocol import Finish, Stopping
from engine.vocabulary import Vocabulary


class TextRules:
    """How a request's tokens become text. Its choices share this, since stop strings can be large."""

    def __init__(self, vocabulary: Vocabulary, stopping: Stopping) -> None:
        self.vocabulary = vocabulary
        self.skip_special = stopping.skip_special_tokens
        self.shown = stopping.shown_tokens
        self._stops = [] if stopping.include_stop else sorted(stop.encode() for stop in stopping.strings)
        self._first_bytes = {stop[0] for stop in self._stops}

    def possible_stop(self, data: bytes) -> int:
        """Where the longest tail that begins a stop string starts."""
        if self._stops:
            for start, byte in enumerate(data):
                if byte in self._first_bytes and self._begins_stop(data[start:]):
                    return start
        return len(data)

    def _begins_stop(self, tail: bytes) -> bool:
        place = bisect_left(self._stops, tail)
        return place < len(self._stops) and self._stops[place].startswith(tail)


class TextStream:
    """Holds back incomplete characters and whatever could still become a stop string.

    The worker decides stops. Only the held bytes are kept, so the cost does not grow with the text.
    """

    def __init__(self, rules: TextRules) -> None:
        self._rules = rules
        self._held = b""
        self._decoder = _utf8_decoder()

    def feed(self, tokens: Iterable[int], finish: Finish | None = None) -> str:
        """The text that is certain now that `tokens` have come; with `finish`, all that is left."""
        rules = self._rules
        data = self._held + b"".join(
            [rules.vocabulary.text_bytes(token, rules.skip_special, rules.shown) for token in tokens]
        )
        certain = rules.possible_stop(data) if finish is None else max(len(data) - finish.cut, 0)
        self._held = data[certain:]
        return self._decoder.decode(data[:certain], final=finish is not None)


class TextOffsets:
    """For each token of a text in turn, the number of characters that are whole before it."""

    def __init__(self, vocabulary: Vocabulary, skip_special: bool, start: int = 0) -> None:
        self._vocabulary = vocabulary
        self._skip_special = skip_special
        self._characters = start
        self._decoder = _utf8_decoder()

    def feed(self, tokens: Iterable[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._characters)
            self._characters += len(self._decoder.decode(self._vocabulary.text_bytes(token, self._skip_special)))
        return offsets


def _utf8_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")(errors="replace")
