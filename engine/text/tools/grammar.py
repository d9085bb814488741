"""One grammar for a reply that may or must call tools."""

import re
from collections import Counter
from collections.abc import Sequence

from engine.errors import RequestError
from engine.grammar.spec import GrammarSpec, Structure, from_structure
from engine.text.conversation import Named, Tool, ToolChoice
from engine.text.tools.formats import ToolFormat

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def tools_grammar(
    format: ToolFormat,
    tools: Sequence[Tool],
    choice: ToolChoice,
    parallel: bool,
    answer: GrammarSpec | None,
    markup: Sequence[str] = (),
) -> GrammarSpec:
    """`answer` holds a reply that calls nothing, and free text holds no `markup`. A named function is called once."""
    _check(format, tools, choice)
    named = choice.name if isinstance(choice, Named) else None
    options = [_call(format, tool) for tool in tools if named in (None, tool.name)]
    calls: Structure = {"type": "or", "elements": options}
    if parallel and named is None and format.separator is not None:
        calls = {"type": "tags_with_separator", "tags": options, "separator": format.separator, "at_least_one": True}
    if format.lead:
        calls = _sequence({"type": "optional", "content": {"type": "const_string", "value": format.lead}}, calls)
    return from_structure(_calls_or_answer(format, calls, answer, markup) if choice == "auto" else calls, "tools")


def _check(format: ToolFormat, tools: Sequence[Tool], choice: ToolChoice) -> None:
    if not tools:
        raise RequestError("`tool_choice` needs at least one tool in `tools`.", "tools")
    names = Counter(tool.name for tool in tools)
    name, count = names.most_common(1)[0]
    if count > 1:
        raise RequestError(f"{count} tools are named {name!r}.", "tools")
    if isinstance(choice, Named) and choice.name not in names:
        raise RequestError(f"`tool_choice` names the function {choice.name!r}, which is not in `tools`.", "tool_choice")
    if choice == "auto" and not format.native:
        raise RequestError(
            "This model's chat template has no tool format that the server knows, so the model cannot decide whether "
            'to call a tool. Set `tool_choice` to "required", "none" or a named function.',
            "tool_choice",
        )


def _call(format: ToolFormat, tool: Tool) -> Structure:
    arguments = {
        "type": "json_schema",
        "json_schema": tool.parameters or _NO_ARGUMENTS,
        "within": {"type": "object"},
        "strict": tool.strict,
        "param": tool.param,
    }
    return {"type": "tag", "begin": format.head(tool.name), "content": arguments, "end": format.tail}


def _calls_or_answer(
    format: ToolFormat, calls: Structure, answer: GrammarSpec | None, markup: Sequence[str]
) -> Structure:
    if answer is not None:
        part = answer.as_part()
        if not format.opening and part.get("type") == "json_schema":
            # With this key an answer could read as a call whose arguments nothing has checked.
            part["within"] = {"allOf": [part["within"]], "patternProperties": {f"^{format.arguments_key}$": False}}
        return {"type": "or", "elements": [calls, part]}
    if format.opening:
        text = {"type": "any_text", "excludes": [format.trigger, format.closing.strip(), *markup]}
        return _sequence(text, {"type": "optional", "content": calls})
    starts = re.escape(format.trigger) + "".join(rf"|[\s\S]*{re.escape(tag)}" for tag in (format.lead, *markup) if tag)
    return {"type": "or", "elements": [calls, {"type": "regex", "pattern": rf"(?!{starts})[\s\S]*"}]}


def _sequence(*elements: Structure) -> Structure:
    return {"type": "sequence", "elements": elements}
