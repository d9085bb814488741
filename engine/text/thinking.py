"""Replies that open with `<think>…</think>`: the grammar that allows it, and the parser that splits it off."""

import re
from enum import Enum, auto

from engine.grammar.spec import GrammarSpec, Structure, from_structure

OPENING, CLOSING = "<think>", "</think>"
_GAP = "\n\n"  # between the closing tag and the answer
_TAG = re.compile(f"{OPENING}|{CLOSING}")


class Stage(Enum):
    """Where a reply stands."""

    BEFORE = auto()  # it may open the tag
    THINKING = auto()
    ANSWERING = auto()


def can_think(chat_template: str | None) -> bool:
    return OPENING in (chat_template or "") or CLOSING in (chat_template or "")


def first_stage(prompt: str, continued: str | None) -> Stage:
    """Where the rendered `prompt` leaves the reply. `continued` is the text of a message that the reply carries on."""
    if continued:
        return Stage.THINKING if continued.rfind(OPENING) > continued.rfind(CLOSING) else Stage.ANSWERING
    end = prompt.rstrip()
    return Stage.THINKING if end.endswith(OPENING) else Stage.ANSWERING if end.endswith(CLOSING) else Stage.BEFORE


def after_thinking(answer: GrammarSpec, stage: Stage, distinct: bool) -> GrammarSpec:
    """One grammar for free thinking and then `answer`. It is unfinished while the thinking is, so nothing stops there.

    A reply may skip its thinking only if `answer` is `distinct`. Otherwise a text could meet `answer` as a whole,
    and break it once the thinking has been split off.
    """
    if stage is Stage.ANSWERING:
        return answer
    parts = [{"type": "any_text", "excludes": [CLOSING]}, _text(CLOSING + _GAP)]
    if stage is Stage.BEFORE:
        parts.insert(0, _text(OPENING))
    thinking: Structure = {"type": "sequence", "elements": parts}
    if stage is Stage.BEFORE and distinct:
        thinking = {"type": "optional", "content": thinking}
    return from_structure({"type": "sequence", "elements": [thinking, answer.as_part()]}, answer.param)


def _text(value: str) -> Structure:
    return {"type": "const_string", "value": value}


class ThinkingParser:
    """However the text is cut into pieces, they join to the same thinking and the same answer.

    With `drops_strays`, a tag that opens or closes nothing is left out of both.
    """

    def __init__(self, stage: Stage, drops_strays: bool = False) -> None:
        self._filters = (_TagFilter(), _TagFilter()) if drops_strays else None
        self.stage = stage
        self._held = ""  # it could become a tag
        self._gap = 0  # line feeds that may still be dropped

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """What is now certain of the thinking, and of the answer."""
        thought, answer = self._split(text, last)
        if self._filters is None:
            return thought, answer
        return self._filters[0].feed(thought, last or self.stage is Stage.ANSWERING), self._filters[1].feed(
            answer, last
        )

    def _split(self, text: str, last: bool) -> tuple[str, str]:
        text, self._held = self._held + text, ""
        if self.stage is Stage.BEFORE:
            if text.startswith(OPENING):
                text, self.stage = text.removeprefix(OPENING), Stage.THINKING
            elif OPENING.startswith(text) and not last:
                text, self._held = "", text
            else:
                self.stage = Stage.ANSWERING
        if self.stage is not Stage.THINKING:
            return "", self._past_gap(text)
        thought, closed, answer = text.partition(CLOSING)
        if closed:
            self.stage, self._gap = Stage.ANSWERING, len(_GAP)
        elif not last:
            self._held = next(CLOSING[:n] for n in reversed(range(len(CLOSING))) if thought.endswith(CLOSING[:n]))
        return thought.removesuffix(self._held), self._past_gap(answer)

    def _past_gap(self, text: str) -> str:
        rest = text[: self._gap].lstrip("\n") + text[self._gap :]
        self._gap = 0 if rest else self._gap - len(text)
        return rest


class _TagFilter:
    def __init__(self) -> None:
        self._held = ""  # it could become a tag

    def feed(self, text: str, last: bool) -> str:
        *whole, rest = _TAG.split(self._held + text)
        tail = rest[rest.rfind("<") :]
        self._held = tail if not last and (OPENING.startswith(tail) or CLOSING.startswith(tail)) else ""
        return "".join(whole) + rest.removesuffix(self._held)
