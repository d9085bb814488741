"""What every dialect's request is read into, and all that a chat template may see."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from engine.grammar.spec import GrammarSpec

TEXT_ARGUMENT = "input"


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any] | None = None  # a JSON schema; None for a function without arguments
    description: str | None = None
    strict: bool = True  # refuse `parameters` that cannot be enforced in full
    param: str = "tools"  # the request field that holds `parameters`
    text_grammar: GrammarSpec | None = None  # holds the text of its one argument, a string named `TEXT_ARGUMENT`


class Named(NamedTuple):
    name: str


ToolChoice = Literal["auto", "required"] | Named


class Call(NamedTuple):
    id: str
    name: str
    arguments: Mapping[str, Any] | str  # text if they are no JSON object, as those of a call cut short


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    thinking: str | None = None
    calls: Sequence[Call] = ()
    call_id: str | None = None  # of the call that a tool's message answers


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()  # those that the model is told of
    tool_choice: ToolChoice = "auto"
    parallel_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)  # the request's own, for the template
    thinking: bool | None = None  # None leaves it to the template
    effort: str | None = None  # of thinking
