"""Each tool's arguments as a part of a grammar."""

import json
from collections.abc import Sequence

from engine.grammar.spec import MAX_BYTES, Structure
from engine.text.conversation import TEXT_ARGUMENT, Tool
from engine.text.tools.types import parameter_types

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_ONE_TEXT = {**_NO_ARGUMENTS, "properties": {TEXT_ARGUMENT: {"type": "string"}}, "required": [TEXT_ARGUMENT]}
_ROOM = MAX_BYTES // 3  # for schemas that are not strict: a grammar may hold each twice, and has other parts
_DEEPEST = 200  # levels of JSON; each step of writing, sending and reading a grammar has a limit above this


def argument_parts(tools: Sequence[Tool], layout: str) -> list[Structure]:
    """A tool that is not strict goes without a schema that the grammar could not even carry, the largest first."""
    parts = [_part(tool, layout) for tool in tools]
    room = _ROOM
    for size, part in sorted(((_size(p), p) for p in parts if p["expendable"]), key=lambda each: each[0] or 0):
        if size is None:
            part |= {"given_up": "it is nested too deeply, or holds NaN, an infinity or a lone surrogate"}
        elif (room := room - size) < 0:
            part |= {"given_up": f"with the smaller schemas it passes {_ROOM >> 10} KiB"}
        if "given_up" in part:
            part |= {"json_schema": True, "texts": None, "types": part["types"] and parameter_types(part["within"])}
    return parts


def _part(tool: Tool, layout: str) -> Structure:
    part: Structure = {
        "type": "json_schema",
        "json_schema": tool.parameters or _NO_ARGUMENTS,
        "within": {"type": "object"} if tool.parameters else _NO_ARGUMENTS,
        "strict": tool.strict,
        "expendable": not tool.strict and bool(tool.parameters or tool.text_grammar),
        "param": tool.param,
        "layout": layout,
    }
    if tool.text_grammar:
        text = tool.text_grammar.as_part()
        source = text.get("pattern", text.get("grammar", ""))
        part["texts"] = {"member": TEXT_ARGUMENT, "syntax": text["type"], "source": source}
        part |= {"json_schema": True, "within": _ONE_TEXT, "param": text["param"] or tool.param}
    described = _ONE_TEXT if tool.text_grammar else part["json_schema"]
    return part | {"types": parameter_types(described) if layout == "xml" else None}


def _size(part: Structure) -> int | None:
    """None if JSON cannot hold it."""
    level = [part["json_schema"]]
    for _ in range(_DEEPEST):
        values = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [value for each in values for value in each]):
            break
    try:
        carried = [part["json_schema"], part.get("texts"), part["types"]]
        return None if level else len(json.dumps(carried, ensure_ascii=False, allow_nan=False).encode())
    except ValueError:
        return None
