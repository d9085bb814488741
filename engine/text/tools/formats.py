"""The ways in which models write a tool call."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine.text.conversation import Tool


@dataclass(frozen=True)
class ToolFormat:
    """A call is `opening {"name": "...", "<arguments_key>": {...}} closing`.

    Calls with an opening may follow free text. Without one, they can only be told from text at the reply's start.
    """

    name: str
    opening: str
    closing: str
    arguments_key: str
    separator: str | None  # between calls; None if a reply holds only one
    lead: str = ""  # the model may write this before its first call
    native: bool = True  # the chat template renders tools, calls and results; if not, use the `describe` methods
    type_lists: bool = True  # the chat template can render a parameter whose `type` is a list

    @property
    def trigger(self) -> str:
        """Text that commits the model to a call."""
        return self.opening.rstrip() or '{"name": "'

    @property
    def tail(self) -> str:
        """What follows a call's arguments."""
        return "}" + self.closing

    def head(self, name: str) -> str:
        """What precedes a call's arguments."""
        return f'{self.opening}{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '

    def describe_tools(self, tools: Sequence[Tool]) -> str:
        """Text for the system message."""
        described = ({"name": t.name, "description": t.description, "parameters": t.parameters} for t in tools)
        lines = (json.dumps({key: value for key, value in d.items() if value}, ensure_ascii=False) for d in described)
        example = self.describe_calls([("function_name", '{"argument_name": "value"}')])
        return "\n".join(["You can call these functions:", *lines, "", "To call one, write:", example])

    def describe_calls(self, calls: Sequence[tuple[str, str]]) -> str:
        """Earlier calls, each a name and its arguments as JSON, as the text of an assistant message."""
        return (self.separator or "\n").join(self.head(name) + arguments + self.tail for name, arguments in calls)

    def describe_result(self, content: str) -> str:
        """A tool's result, as the text of a user message."""
        return f"<tool_response>\n{content}\n</tool_response>"


HERMES = ToolFormat("hermes", "<tool_call>\n", "\n</tool_call>", "arguments", separator="\n")
LLAMA3 = ToolFormat("llama3", "", "", "parameters", separator="; ", lead="<|python_tag|>")
GENERIC = replace(HERMES, name="generic", native=False)

# The first format whose pattern is found in the chat template wins.
_SIGNS = (
    (r"<function=|<arg_key>|<invoke ", GENERIC),  # arguments as XML, inside the same tags as Hermes's
    (r"(?s)json_to_python_type.*<tool_call>", replace(HERMES, type_lists=False)),  # endless recursion on "null"
    (r"<tool_call>", HERMES),
    (r"only supports single tool-calls", replace(LLAMA3, separator=None)),  # would refuse the next turn otherwise
    (r'(?s)^(?=.*ipython)(?=.*"parameters\\?": )', LLAMA3),
)


def pick_format(chat_template: str | None) -> ToolFormat:
    return next((format for sign, format in _SIGNS if re.search(sign, chat_template or "")), GENERIC)
