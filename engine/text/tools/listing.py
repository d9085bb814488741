"""Tools as a template takes them, or as text for one that does not."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from engine.grammar.schema.node import TYPES
from engine.text.conversation import Call, Tool
from engine.text.tools.formats import ToolFormat

Json = dict[str, Any]

EXAMPLE = Call("", "function_name", {"argument_name": "value"})


def as_function(tool: Tool, tool_format: ToolFormat) -> Json:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    if not tool_format.type_lists:
        parameters = _without_type_lists(parameters)
    return {"name": tool.name, "description": tool.description or "", "parameters": parameters}


def as_text(tools: Sequence[Tool]) -> str:
    """For the system message, where `EXAMPLE` follows it. Small models are very sensitive to this wording."""
    described = ({"name": t.name, "description": t.description, "parameters": t.parameters} for t in tools)
    listed = json.dumps([{key: value for key, value in d.items() if value} for d in described], ensure_ascii=False)
    return (
        f"You answer questions by calling functions. These are the functions:\n<tools>{listed}</tools>\n\n"
        "If a function can help, reply with only the call, in exactly this format:"
    )


def flattened(tool: Tool) -> Tool:
    """With a schema of the plainest kind. Each parameter's own goes to its description, where the model sees it."""
    schema = tool.parameters or {}
    properties, required = schema.get("properties"), schema.get("required")
    flat = {
        name: {"type": _one_type(each), "description": json.dumps(each, ensure_ascii=False)}
        for name, each in (properties.items() if isinstance(properties, dict) else ())
    }
    needed = [name for name in flat if isinstance(required, list) and name in required]
    rest = {
        key: value for key, value in schema.items() if key not in ("type", "required", "properties" if flat else "")
    }
    note = f"More of the parameters' schema: {json.dumps(rest, ensure_ascii=False)}" if rest else None
    return tool._replace(
        parameters={"type": "object", "properties": flat, "required": needed},
        description="\n".join(filter(None, [tool.description, note])),
    )


def _one_type(schema: object) -> str:
    kind = schema.get("type") if isinstance(schema, dict) else None
    return next((each for each in (kind if isinstance(kind, list) else [kind]) if each in TYPES[:-1]), "string")


def _without_type_lists(schema: Any) -> Any:
    """The same schema, with `anyOf` for each list of types in it and in its members."""
    if not isinstance(schema, Mapping):
        return schema
    keywords = {keyword: _without_type_lists(value) for keyword, value in schema.items()}
    if isinstance(keywords.get("type"), list):
        types = keywords.pop("type")
        keywords.setdefault("anyOf", [{"type": name} for name in types])
    return keywords
