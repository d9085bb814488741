"""Turns OpenAI's messages and tools into those that the model's chat template understands."""

import json
from typing import Any

from deployments.router.dialects.schemas.chat import Conversation, Message, ToolCall
from deployments.router.dialects.schemas.generation import join_parts
from deployments.router.http.encoding import Json
from deployments.router.http.parsing import parse_json
from engine.errors import RequestError
from engine.text.chat import ChatTemplate
from engine.text.thinking import Stage, first_stage
from engine.text.tools import Tool, ToolFormat, pick_format


def offered_tools(body: Conversation) -> list[Tool]:
    """With `tool_choice: "none"` the model is not told of any, so that it does not write a call as text."""
    functions = [] if body.tool_choice == "none" else [tool.function for tool in body.tools]
    return [
        Tool(each.name, each.parameters, each.description, each.strict, f"tools[{index}].function.parameters")
        for index, each in enumerate(functions)
    ]


def render_conversation(body: Conversation, template: ChatTemplate) -> str:
    tools = offered_tools(body)
    tool_format = pick_format(template.for_tools if tools else template.plain)  # only one of them may know calls
    if tool_format.native:
        messages = [_native_message(message) for message in body.messages]
    else:
        messages = _plain_messages(body.messages, tools, tool_format)
    prompted = not body.continue_final_message if body.add_generation_prompt is None else body.add_generation_prompt
    return template.render(
        messages,
        [_native_tool(tool, tool_format) for tool in tools] if tool_format.native else [],
        prompted,
        body.continue_final_message,
        body.chat_template_kwargs,
    )


def thinking_stage(body: Conversation, prompt: str) -> Stage:
    """Where the reply starts, for a model that can think."""
    stage = first_stage(prompt, join_parts(body.messages[-1].content, "\n") if body.continue_final_message else None)
    declined = body.chat_template_kwargs.get("enable_thinking") is False
    return Stage.ANSWERING if stage is Stage.BEFORE and declined else stage


def _text_message(message: Message) -> Json:
    role = "system" if message.role == "developer" else message.role
    extras = message.model_dump(include={"name", "reasoning_content"}, exclude_none=True)
    return {"role": role, "content": join_parts(message.content, "\n"), **extras}


def _native_message(message: Message) -> Json:
    native = _text_message(message)
    if message.tool_calls:
        native["tool_calls"] = [_native_call(call) for call in message.tool_calls]
    if message.tool_call_id is not None:
        native["tool_call_id"] = message.tool_call_id
    return native


def _native_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": _arguments(call)}}


def _native_tool(tool: Tool, tool_format: ToolFormat) -> Json:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    if not tool_format.type_lists:
        parameters = _without_type_lists(parameters)
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _without_type_lists(schema: Any) -> Any:
    """The same schema, with `anyOf` for each list of types in it and in its members."""
    if not isinstance(schema, dict):
        return schema
    keywords = {keyword: _without_type_lists(value) for keyword, value in schema.items()}
    if isinstance(keywords.get("type"), list):
        types = keywords.pop("type")
        keywords.setdefault("anyOf", [{"type": name} for name in types])
    return keywords


def _arguments(call: ToolCall) -> dict[str, Any] | str:
    """Templates want an object. Arguments that are none, such as those of a call cut short, stay text."""
    arguments = call.function.arguments or {}
    try:
        return parse_json(arguments.encode()) if isinstance(arguments, str) else arguments
    except RequestError:
        return arguments


def _plain_messages(messages: list[Message], tools: list[Tool], tool_format: ToolFormat) -> list[Json]:
    """For a template that knows nothing of tools: they, their calls and their results all become text."""
    turns: list[tuple[Json, list[str]]] = []
    for before, message in zip([None, *messages], messages, strict=False):
        plain = _text_message(message)
        if message.role != "tool":
            turns.append((plain, [plain["content"], _plain_calls(message, tool_format)]))
            continue
        # Results share a turn, since many templates want turns to alternate.
        if before is None or before.role != "tool":
            turns.append(({"role": "user"}, []))
        turns[-1][1].append(tool_format.describe_result(plain["content"]))
    if tools:
        if turns[0][0]["role"] != "system":
            turns.insert(0, ({"role": "system"}, []))
        turns[0][1].append(tool_format.describe_tools(tools))
    return [plain | {"content": "\n".join(filter(None, texts))} for plain, texts in turns]


def _plain_calls(message: Message, tool_format: ToolFormat) -> str:
    calls = [(call.function.name, json.dumps(_arguments(call), ensure_ascii=False)) for call in message.tool_calls]
    return tool_format.describe_calls(calls)
