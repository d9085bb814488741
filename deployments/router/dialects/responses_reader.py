"""Reads the requests of /v1/responses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydantic_core import to_json

from deployments.router.dialects.constraints import Schema, answer_grammar
from deployments.router.dialects.history import call_arguments, template_role, thinking_switches
from deployments.router.dialects.intake import Intake
from deployments.router.dialects.job import Job
from deployments.router.dialects.params import GenerationParams
from deployments.router.dialects.responses_writer import Callee, ResponsesWriter
from deployments.router.dialects.schemas import responses as schemas
from deployments.router.dialects.schemas.base import LeftOut
from deployments.router.dialects.schemas.generation import MAX_TOOLS, join_parts
from deployments.router.http.caller import Caller
from deployments.router.http.encoding import Json
from engine.errors import RequestError
from engine.grammar import spec
from engine.protocol import Request
from engine.text.conversation import TEXT_ARGUMENT, Call, Conversation, Message, Named, Tool, ToolChoice

MAX_REPEATED_BYTES = 2 << 20  # of a field that the reply repeats: it is held until then, and a stream says it thrice

_FIELD_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "reasoning_effort": "reasoning.effort"}
_REPEATED = {"instructions", "tool_choice", "parallel_tool_calls", "text", "metadata"}


def read_responses(intake: Intake, body: schemas.ResponsesRequest, caller: Caller) -> Job:
    declared = list(_declared(body))
    tools, choice = _offered(body, [tool for tool, _ in declared])
    conversation = Conversation(
        _messages(body),
        tools,
        choice,
        body.parallel_tool_calls,
        variables=body.chat_template_kwargs,
        **thinking_switches(body.reasoning.effort),
    )
    asked = body.text.format
    schema = Schema("text.format", asked.definition, bool(asked.strict))
    params = GenerationParams(
        body,
        caller,
        answer_grammar(body, [schema], "text.format" if asked.type == "json_object" else None),
        body.max_output_tokens,
        may_end_with_context=True,
        thinking_budget=body.thinking_token_budget,
        field_names=_FIELD_NAMES,
    )
    work = intake.converse(conversation, params)
    head = {"id": caller.request_id, "model": intake.model, **_repeated(body, work.prompts[0][0])}
    callees = {tool.name: callee for tool, callee in declared}
    return Job(work, ResponsesWriter(body.stream, body.include_reasoning, head, callees), body.stream)


def _repeated(body: schemas.ResponsesRequest, request: Request) -> Json:
    """The settings that a response tells, as they are in force."""
    repeated = body.model_dump(include=_REPEATED, exclude_none=True, by_alias=True) | {
        "tools": [tool.model_dump(exclude_none=True) for tool in body.tools if not isinstance(tool, LeftOut)],
        "reasoning": {"effort": body.reasoning.effort},
        "temperature": request.sampling.temperature,
        "top_p": request.sampling.top_p,
        "max_output_tokens": request.stopping.max_tokens,
    }
    for name in "tools", "text", "metadata":  # the prompt need not hold these, so its limit does not bound them
        if len(to_json(repeated[name])) > MAX_REPEATED_BYTES:
            raise RequestError(f"`{name}` is larger than the limit of {MAX_REPEATED_BYTES >> 20} MiB.", name)
    return repeated


def _flat_name(namespace: str | None, name: str) -> str:
    """No chat template knows namespaces."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _declared(body: schemas.ResponsesRequest) -> Iterator[tuple[Tool, Callee]]:
    items = enumerate(() if isinstance(body.input, str) else body.input)
    lists = [("tools", body.tools)]
    lists += [(f"input[{at}].tools", item.tools) for at, item in items if isinstance(item, schemas.MoreTools)]
    members: list[tuple[schemas.FunctionTool | schemas.CustomTool, schemas.Namespace | None, str]] = []
    for place, tools in lists:
        for index, tool in enumerate(tools):
            if isinstance(tool, schemas.Namespace):
                members += [(member, tool, f"{place}[{index}].tools[{at}]") for at, member in enumerate(tool.tools)]
            elif not isinstance(tool, LeftOut):
                members.append((tool, None, f"{place}[{index}]"))
    if len(members) > MAX_TOOLS:
        raise RequestError(f"There are {len(members)} tools in all, and the limit is {MAX_TOOLS}.", "tools")
    for member, namespace, param in members:
        callee = Callee(member.name, namespace.name if namespace else None, isinstance(member, schemas.CustomTool))
        # A namespace's own words go with its first tool alone, so that they are not multiplied.
        preface = namespace.description if namespace and member is namespace.tools[0] else ""
        description = "\n".join(filter(None, (preface, member.description))) or None
        yield _tool(member, _flat_name(callee.namespace, callee.name), description, param), callee


def _tool(tool: schemas.FunctionTool | schemas.CustomTool, name: str, description: str | None, param: str) -> Tool:
    if isinstance(tool, schemas.FunctionTool):
        return Tool(name, tool.parameters, description, tool.strict, f"{param}.parameters")
    text: Json = {"type": "string"}
    grammar, param = None, f"{param}.format"
    if (definition := tool.format.definition) is not None:
        text["description"] = f"It follows this {tool.format.syntax} grammar:\n{definition}"
        grammar = (spec.from_regex if tool.format.syntax == "regex" else spec.from_ebnf)(definition, param)
    parameters = {
        "type": "object",
        "properties": {TEXT_ARGUMENT: text},
        "required": [TEXT_ARGUMENT],
        "additionalProperties": False,
    }
    return Tool(name, parameters, description, False, param, grammar)


def _offered(body: schemas.ResponsesRequest, tools: list[Tool]) -> tuple[list[Tool], ToolChoice]:
    choice: ToolChoice
    match body.tool_choice:
        case "none":
            return [], "auto"
        case schemas.NamedTool(namespace=namespace, name=name):
            choice = Named(_flat_name(namespace, name))
        case schemas.AllowedTools(mode=choice, tools=allowed):
            names = {_flat_name(each.namespace, each.name) for each in allowed}
            if unknown := names - {tool.name for tool in tools}:
                raise RequestError(f"`tool_choice` allows {min(unknown)!r}, which is not in `tools`.", "tool_choice")
            tools = [tool for tool in tools if tool.name in names]
        case "auto" | "required" as choice:
            pass
    if not tools and choice != "auto":
        raise RequestError("`tool_choice` needs a function or a custom tool in `tools`.", "tool_choice")
    return tools, choice


def _messages(body: schemas.ResponsesRequest) -> list[Message]:
    """A turn of the assistant is several items here: thinking, text and calls."""
    opening = [Message("system", body.instructions)] if body.instructions else []
    if isinstance(body.input, str):
        return [*opening, Message("user", body.input)]
    turns: list[list[Message]] = []
    for message in filter(None, map(_message, body.input)):
        last = turns[-1][-1] if turns else None
        if last and last.role == message.role == "assistant" and _goes_on(turns[-1], message):
            turns[-1].append(message)
        else:
            turns.append([message])
    if not (opening or turns):
        raise RequestError("`input` holds no message.", "input")
    return [*opening, *map(_joined, turns)]


def _goes_on(turn: Sequence[Message], message: Message) -> bool:
    """Text ends a turn, unless a call comes after it or came just before."""
    return bool(message.calls or not turn[-1].content or (len(turn) > 1 and turn[-2].calls))


def _joined(turn: Sequence[Message]) -> Message:
    return replace(
        turn[0],
        content="\n".join(each.content for each in turn if each.content),
        thinking="\n".join(each.thinking for each in turn if each.thinking) or None,
        calls=[call for each in turn for call in each.calls],
    )


def _message(item: schemas.Item) -> Message | None:
    match item:
        case schemas.MessageItem():
            return Message(template_role(item.role), join_parts(item.content, "\n"))
        case schemas.ReasoningItem():
            thinking = "\n".join(part.text for part in item.content or item.summary)
            return Message("assistant", thinking=thinking) if thinking else None
        case schemas.FunctionCall() | schemas.CustomCall():
            given = item.arguments if isinstance(item, schemas.FunctionCall) else {TEXT_ARGUMENT: item.input}
            call = Call(item.call_id, _flat_name(item.namespace, item.name), call_arguments(given))
            return Message("assistant", calls=[call])
        case schemas.CallOutput():
            return Message("tool", join_parts(item.output, "\n"), call_id=item.call_id)
    return None
