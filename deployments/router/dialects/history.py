"""What the readers of several dialects do alike to earlier turns."""

from collections.abc import Mapping
from typing import Any, Literal

from deployments.router.http.parsing import parse_json
from engine.errors import RequestError

Role = Literal["system", "user", "assistant", "tool"]


def template_role(role: Role | Literal["developer"]) -> Role:
    return "system" if role == "developer" else role


def call_arguments(arguments: str | Mapping[str, Any]) -> Mapping[str, Any] | str:
    """Templates want an object. Arguments that are none, such as those of a call cut short, stay text."""
    try:
        return parse_json((arguments or "{}").encode()) if isinstance(arguments, str) else arguments
    except RequestError:
        return arguments


def thinking_switches(effort: str | None) -> dict[str, Any]:
    """The fields of `Conversation` that OpenAI's effort stands for."""
    return {"thinking": None if effort is None else effort != "none", "effort": None if effort == "none" else effort}
