"""What a chat template can render. Its text would not tell, so it is tried on small conversations."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from engine.errors import RequestError

Json = dict[str, Any]
Render = Callable[[list[Json], list[Json]], str]  # from messages and tools; raises `RequestError`

_ID = "probe0001"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "Any."}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "Probes.", "parameters": _PARAMETERS}}


class Abilities(NamedTuple):
    """Each says that the template neither refuses nor drops something."""

    tools: bool = True
    calls: bool = True  # with their results
    orphans: bool = True  # a result without a call
    system: bool = True  # at the start
    systems: bool = True  # several at the start
    late_system: bool = True
    repeats: bool = True  # of the user's turn, and of the assistant's
    user_after_result: bool = True
    assistant_first: bool = True


def find_abilities(render: Render) -> Abilities:
    def shows(*roles: str, tools: bool = False) -> bool:
        marks = [f"probe{index}x" for index in range(len(roles))]
        with contextlib.suppress(RequestError):
            text = render(list(map(_message, roles, marks)), [_TOOL] if tools else [])
            return all(mark in text for mark in marks)
        return False

    if not shows("user") and not shows("user", tools=True):  # then nothing can be learned, so nothing is changed
        return Abilities()
    with_tools = not shows("user")
    question, tools = [_message("user", "Hi")], with_tools
    with contextlib.suppress(RequestError):
        tools = with_tools or render(question, [_TOOL]) != render(question, [])
    return Abilities(
        tools=tools,
        calls=shows("user", "call", "tool", tools=tools),
        orphans=shows("user", "assistant", "tool", tools=tools),
        system=shows("system", "user", tools=with_tools),
        systems=shows("system", "system", "user", tools=with_tools),
        late_system=shows("system", "user", "assistant", "system", "user", tools=with_tools),
        repeats=shows("user", "user", "assistant", "assistant", "user", tools=with_tools),
        user_after_result=shows("user", "call", "tool", "user", tools=tools),
        assistant_first=shows("assistant", "user", tools=with_tools),
    )


def _message(role: str, text: str) -> Json:
    if role == "call":
        call = {"id": _ID, "type": "function", "function": {"name": "probe_tool", "arguments": {"x": text}}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    return {"role": role, "content": text} | ({"tool_call_id": _ID, "name": "probe_tool"} if role == "tool" else {})
