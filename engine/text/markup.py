"""Keeps the tokens that mark a conversation's turns out of users' text, whatever the tokenizer.

Before rendering, each spelling of one in a user's text is broken by `ESCAPE`. The encoder drops that only after it has
looked for such tokens, and `PromptEncoder` spells out any that the tokenizer finds nonetheless.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.tokenizer_spec import TokenizerSpec

ESCAPE = "\ufdd0\ufdd1"  # Unicode keeps these two code points for a program's own use
_QUOTED_ESCAPE = ascii(ESCAPE).strip("'")  # as it comes out of a template that prints a whole dict, or ASCII JSON
_BARRED = re.compile(r"<[|｜].+[|｜]>")  # the marks of turns, which some tokenizers do not call special


class Rendered(str):
    """A conversation's text, in which only the template's own spellings of markup are unbroken."""


class Markup:
    def __init__(self, tokenizer: TokenizerSpec) -> None:
        special = set(tokenizer.all_special_ids)
        added = {
            token: entry
            for token, entry in tokenizer.added_tokens_decoder.items()
            if entry.special or token in special or _BARRED.fullmatch(entry.content)
        }
        self.spellings = {token: entry.content for token, entry in added.items()}
        self.normalized = any(entry.normalized for entry in added.values())  # then other spellings may match too
        self._by_start: dict[str, list[str]] = {}
        for spelling in (*self.spellings.values(), _QUOTED_ESCAPE):
            self._by_start.setdefault(spelling[:2], []).append(spelling)
        self._beginnings = {
            each[:end] for each in self.spellings.values() if not each[0].isalnum() for end in range(1, len(each))
        }
        self._longest = max(map(len, self._beginnings), default=0)

    def escaped(self, value: Any) -> Any:
        """The same JSON value, with no spelling left whole in any of its texts, unless that is `Rendered`."""
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escaped(item) for item in value]
        if not isinstance(value, str) or isinstance(value, Rendered):
            return value
        for start, spellings in self._by_start.items():
            for spelling in spellings if start in value else ():
                value = value.replace(spelling, spelling[0] + ESCAPE + spelling[1:])
        # A template may trim this text and put the next one right behind it, which could finish a spelling.
        end = len(value.rstrip())
        for begin in reversed(range(max(0, end - self._longest), end)):
            if value[begin:end] in self._beginnings:
                return value[: begin + 1] + ESCAPE + value[begin + 1 :]
        return value

    def rendered(self, text: str) -> Rendered:
        return Rendered(text.replace(_QUOTED_ESCAPE, ESCAPE))

    def is_forged(self, token: int, text: str, start: int, end: int) -> bool:
        """Whether the token, which the tokenizer found at `text[start:end]`, is markup that no template wrote."""
        if (spelling := self.spellings.get(token)) is None or start == end:
            return False
        return spelling.strip() not in text[start:end] or (len(spelling) == 1 and text.startswith(ESCAPE, end))
