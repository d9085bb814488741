"""What one reply may hold. Its grammar and its parser are both made from this."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from engine.errors import RequestError
from engine.grammar.spec import GrammarSpec, Structure
from engine.text.conversation import Named, Tool, ToolChoice
from engine.text.holding import any_of
from engine.text.thinking import Stage, ThinkingFormat
from engine.text.tools.formats import ID, ID_PATTERN, NAME, ToolFormat, spelled_name
from engine.text.tools.schemas import argument_parts

REGULAR = ("regex", "choice")  # the kinds of answer that can be kept from starting as something else does


@dataclass(frozen=True)
class Reply:
    """Raises `RequestError` if the tools and the choice do not fit."""

    tool_format: ToolFormat
    tools: Sequence[Tool] = ()
    choice: ToolChoice = "auto"
    parallel: bool = True
    answer: GrammarSpec | None = None  # holds a reply that calls nothing
    thinking: ThinkingFormat | None = None
    stage: Stage = Stage.ANSWERING
    markup: tuple[str, ...] = ()  # the tags of thinking, if they are special tokens: free text cannot hold them
    strays: tuple[str, ...] = ()  # tags that are left out where they open or close nothing

    def __post_init__(self) -> None:
        if not self.tools and self.choice != "auto":
            raise RequestError("`tool_choice` needs at least one tool in `tools`.", "tools")
        names = Counter(tool.name for tool in self.tools)
        for name, count in names.items():
            if count > 1:
                raise RequestError(f"{count} tools are named {name!r}.", "tools")
        if isinstance(self.choice, Named) and (name := self.choice.name) not in names:
            raise RequestError(f"`tool_choice` names the function {name!r}, which is not in `tools`.", "tool_choice")

    @property
    def answer_headers(self) -> tuple[str, ...]:
        return self.thinking.answer_headers if self.thinking else ()

    @property
    def may_think(self) -> bool:
        return self.thinking is not None and self.stage is not Stage.ANSWERING

    @cached_property
    def answer_kind(self) -> str | None:
        return None if self.answer is None else str(self.answer.as_part().get("type"))

    @cached_property
    def callable(self) -> list[Tool]:
        return [tool for tool in self.tools if not isinstance(self.choice, Named) or tool.name == self.choice.name]

    @cached_property
    def calls(self) -> ToolFormat:
        return self.tool_format if self.answer is None else self.tool_format.beside_json()

    @cached_property
    def call_starts(self) -> tuple[str, ...]:
        """A reply that starts with one of these calls, and any other that cannot call after text does not."""
        triggers = self.calls.triggers if self.tools else ()
        if self.answer is not None:  # only a whole head tells a call from JSON, or from a text of the client's grammar
            triggers = tuple(each for each in triggers if self.answer_kind in REGULAR and not each.startswith("{"))
        starts = self.calls.starts([tool.name for tool in self.callable])
        return (*triggers, *(start for start in starts if not start.startswith(triggers)))

    @cached_property
    def arguments(self) -> dict[str, Structure]:
        """The schema of each tool that may be called, by its name."""
        parts = argument_parts(self.callable, self.calls.layout)
        return {tool.name: part for tool, part in zip(self.callable, parts, strict=True)}

    @cached_property
    def names(self) -> dict[str, str]:
        """The tools' names, by each way in which a head spells them."""
        return {spelled_name(head, tool.name): tool.name for head in self.calls.heads for tool in self.callable}

    @cached_property
    def head(self) -> re.Pattern[str]:
        """Its one group that matches is a key of `names`."""
        name = f"({any_of(self.names).pattern})"
        patterns = (
            # Where nothing closes the name, one could be the start of another.
            re.escape(head).replace(re.escape(ID), ID_PATTERN).replace(re.escape(NAME), name)
            + r"(?=\{)" * head.endswith(NAME)
            for head in self.calls.heads
        )
        return re.compile("|".join(patterns))
