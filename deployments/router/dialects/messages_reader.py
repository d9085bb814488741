"""Reads the requests of Anthropic's /v1/messages."""

from collections.abc import Iterator, Sequence

from deployments.router.dialects.constraints import Schema, answer_grammar
from deployments.router.dialects.intake import Intake
from deployments.router.dialects.job import Job
from deployments.router.dialects.messages_writer import MessagesWriter, thinking_in
from deployments.router.dialects.params import GenerationParams
from deployments.router.dialects.schemas import messages as schemas
from deployments.router.dialects.schemas.generation import MAX_MESSAGES, MAX_TOOLS
from deployments.router.http.caller import Caller
from deployments.router.http.encoding import Json
from engine.errors import RequestError
from engine.text.conversation import Call, Conversation, Message, Named, Tool, ToolChoice

_BILLING_HEADER = "x-anthropic-billing-header:"  # Claude Code changes it with every request, which defeats the cache
_THINKING = {"enabled": True, "disabled": False, "adaptive": None}


def read_messages(intake: Intake, body: schemas.MessagesRequest, caller: Caller) -> Job:
    formats = {"output_config.format": body.output_config.format, "output_format": body.output_format}
    budget = body.thinking.budget_tokens
    params = GenerationParams(
        body,
        caller,
        answer_grammar(body, [Schema(param, each.definition, False) for param, each in formats.items() if each]),
        body.max_tokens,
        may_end_with_context=True,
        stop=body.stop_sequences,
        thinking_budget=body.thinking_token_budget if budget is None else budget,
        field_names={"reasoning_effort": "thinking"},
    )
    work = intake.converse(_conversation(body), params)
    request = work.prompts[0][0]
    fills_context = len(request.prompt) + request.stopping.max_tokens == intake.max_model_len()
    writer = MessagesWriter(
        body.stream,
        body.include_reasoning,
        {"id": caller.request_id, "model": intake.model},
        hides_thinking=body.thinking.display == "omitted",
        ends_with_context=fills_context and request.stopping.max_tokens != body.max_tokens,
    )
    return Job(work, writer, body.stream)


def count_tokens(intake: Intake, body: schemas.MessagesRequest) -> Json:
    intake.check_model(body.model)
    return {"input_tokens": len(intake.tokenize(_conversation(body)))}


def _conversation(body: schemas.MessagesRequest) -> Conversation:
    asked, tools = body.tool_choice, _tools(body)
    choice: ToolChoice = Named(asked.name) if asked.name else "required" if asked.type == "any" else "auto"
    if not tools and choice != "auto":
        raise RequestError("`tool_choice` needs a tool with an `input_schema` in `tools`.", "tool_choice")
    blocks = [body.system] if isinstance(body.system, str) else [block.text for block in body.system]
    texts = (text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in blocks)
    system = "\n".join(filter(None, texts))
    said = [message for turn in body.messages for message in _messages(turn)]
    if len(said) > MAX_MESSAGES:
        raise RequestError(f"There are {len(said)} turns and results, and the limit is {MAX_MESSAGES}.", "messages")
    messages = [Message("system", system), *said] if system else said
    if not messages:
        raise RequestError("`messages` holds no text.", "messages")
    last = messages[-1]
    is_prefill = last.role == "assistant" and bool(last.content) and not last.calls
    return Conversation(
        messages,
        [] if asked.type == "none" else tools,
        choice,
        parallel_calls=not asked.disable_parallel_tool_use,
        add_generation_prompt=not is_prefill,
        continue_final_message=is_prefill,
        variables=body.chat_template_kwargs,
        thinking=_THINKING[body.thinking.type],
        effort=body.output_config.effort,
    )


def _tools(body: schemas.MessagesRequest) -> list[Tool]:
    """Those on offer at the conversation's end. A later definition replaces an earlier one."""
    declared = [(f"tools[{index}]", tool) for index, tool in enumerate(body.tools)]
    added: dict[str, tuple[str, schemas.CustomTool]] = {}
    removed: dict[str, bool] = {}
    for number, turn in enumerate(body.messages):
        for index, block in enumerate(turn.blocks):
            match block:
                case schemas.ToolChange(tool=schemas.ToolReference(name=name)):
                    removed[name] = block.type == "tool_removal"
                case schemas.ToolChange(tool=schemas.ToolDefinition(definition=schemas.CustomTool() as tool)):
                    added[tool.name] = f"messages[{number}].content[{index}].tool.definition", tool
                    removed[tool.name] = block.type == "tool_removal"
    offered = [added.pop(tool.name, (param, tool)) for param, tool in declared if isinstance(tool, schemas.CustomTool)]
    offered += added.values()
    if len(offered) > MAX_TOOLS:
        raise RequestError(f"There are {len(offered)} tools in all, and the limit is {MAX_TOOLS}.", "tools")
    return [
        Tool(tool.name, tool.input_schema, tool.description, tool.strict, f"{param}.input_schema")
        for param, tool in offered
        if not removed.get(tool.name)
    ]


def _messages(turn: schemas.Turn) -> Iterator[Message]:
    """Each result in a user's turn is a message of its own, before the turn's text."""
    blocks = turn.blocks
    texts = [block.text for block in blocks if isinstance(block, schemas.TextBlock)]
    thoughts = [
        each.thinking or thinking_in(each.signature) for each in blocks if isinstance(each, schemas.ThinkingBlock)
    ]
    calls = [Call(block.id, block.name, block.input) for block in blocks if isinstance(block, schemas.ToolUse)]
    for block in blocks:
        if isinstance(block, schemas.ToolResult):
            yield Message("tool", "Error: " * block.is_error + _result(block.content), call_id=block.tool_use_id)
    if texts or thoughts or calls:
        yield Message(turn.role, "\n".join(texts), thinking="\n".join(filter(None, thoughts)) or None, calls=calls)


def _result(content: str | Sequence[schemas.TextBlock | schemas.FoundTool]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(
        block.text if isinstance(block, schemas.TextBlock) else f"The tool {block.tool_name} can now be called."
        for block in content
    )
