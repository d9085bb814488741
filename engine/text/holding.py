"""Finding tags in text that comes in pieces."""

import re
from collections.abc import Collection


def before_partial(text: str, tags: Collection[str]) -> str:
    """The text, less its longest end that begins one of the tags."""
    for start in range(max(0, len(text) - max(map(len, tags), default=0) + 1), len(text)):
        if any(tag.startswith(text[start:]) for tag in tags):
            return text[:start]
    return text


def any_of(tags: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tags, key=len, reverse=True))) or "(?!)")


class TagFilter:
    """Leaves the tags out."""

    def __init__(self, tags: Collection[str]) -> None:
        self._tags = tags
        self._pattern = any_of(tags)
        self._held = ""

    def feed(self, text: str, last: bool) -> str:
        *whole, rest = self._pattern.split(self._held + text)
        certain = rest if last else before_partial(rest, self._tags)
        self._held = rest[len(certain) :]
        return "".join(whole) + certain
