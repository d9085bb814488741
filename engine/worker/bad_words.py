"""Keeps runs of tokens out of an answer, by forbidding the last token of each after the others."""

from collections.abc import Sequence


class BadWords:
    def __init__(self, words: Sequence[tuple[int, ...]], prompt_length: int) -> None:
        self._prompt_length = prompt_length
        self._endings: dict[tuple[int, ...], set[int]] = {}
        for word in words:
            self._endings.setdefault(word[:-1], set()).add(word[-1])
        self._lengths = {len(start) for start in self._endings}
        self._longest = max(self._lengths)

    def banned(self, tokens: Sequence[int], draft: Sequence[int]) -> frozenset[int]:
        """What may not follow the committed tokens and the draft."""
        tail = (*tokens[max(self._prompt_length, len(tokens) - self._longest) :], *draft)
        starts = (tail[len(tail) - length :] for length in self._lengths if length <= len(tail))
        return frozenset(token for start in starts for token in self._endings.get(start, ()))
