"""Reads the requests of /v1/chat/completions and /v1/completions."""

from dataclasses import replace

from deployments.router.dialects.chat_writer import ChatWriter
from deployments.router.dialects.chunks import ChoiceWriter, ChunkWriter
from deployments.router.dialects.completion_writer import CompletionWriter
from deployments.router.dialects.constraints import response_format_grammar
from deployments.router.dialects.history import call_arguments, template_role, thinking_switches
from deployments.router.dialects.intake import Intake
from deployments.router.dialects.job import Job
from deployments.router.dialects.params import GenerationParams
from deployments.router.dialects.schemas import chat
from deployments.router.dialects.schemas.completions import CompletionRequest
from deployments.router.dialects.schemas.generation import join_parts
from deployments.router.http.caller import Caller
from engine.text.conversation import Call, Conversation, Message, Named, Tool, ToolChoice

_DEFAULT_COMPLETION_TOKENS = 16


def read_chat(intake: Intake, body: chat.ChatRequest, caller: Caller) -> Job:
    conversation = replace(chat_conversation(body), parallel_calls=body.parallel_tool_calls)
    params = replace(
        _params(body, caller),
        logprobs=body.top_logprobs if body.logprobs else None,
        thinking_budget=body.thinking_token_budget,
    )
    work = intake.converse(conversation, params)
    (choices,) = work.prompts
    shows_thinking = intake.chat_format.can_think and body.include_reasoning
    writers: dict[str, ChoiceWriter] = {
        choice.id: ChatWriter(
            index, choice, intake.vocabulary, body.return_token_ids, shows_thinking, bool(conversation.tools)
        )
        for index, choice in enumerate(choices)
    }
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    extras = {"prompt_token_ids": choices[0].prompt} if body.return_token_ids else {}
    return Job(work, ChunkWriter(body, caller.request_id, kind, intake.model, writers, extras), body.stream)


def read_completion(intake: Intake, body: CompletionRequest, caller: Caller) -> Job:
    params = _params(body, caller)
    echoes_scores = body.echo and body.logprobs is not None
    if echoes_scores and body.prompt_logprobs is not None:  # one scoring serves both
        params = replace(params, prompt_logprobs=max(body.prompt_logprobs, body.logprobs or 0))
    params = replace(
        params,
        default_tokens=_DEFAULT_COMPLETION_TOKENS,
        logprobs=body.logprobs,
        score_prompt=echoes_scores,
        field_names={**params.field_names, "messages": "prompt"},
    )
    work = intake.complete(body.prompts, params)
    writers: dict[str, ChoiceWriter] = {}
    for prompt, choices in zip(body.prompts, work.prompts, strict=True):
        kept = prompt if body.truncate_prompt_tokens is None else choices[0].prompt
        echo = intake.encoder.echo(kept, body.add_special_tokens) if body.echo else None
        for choice in choices:
            writers[choice.id] = CompletionWriter(
                len(writers), choice, intake.vocabulary, body.return_token_ids, echo, body.prompt_logprobs
            )
    return Job(work, ChunkWriter(body, caller.request_id, "text_completion", intake.model, writers, {}), body.stream)


def chat_conversation(body: chat.ChatFields) -> Conversation:
    """With `tool_choice: "none"` the model is not told of any tool, so that it does not write a call as text."""
    functions = [] if body.tool_choice == "none" else [tool.function for tool in body.tools]
    choice: ToolChoice = "required" if body.tool_choice == "required" else "auto"
    if isinstance(body.tool_choice, chat.NamedTool):
        choice = Named(body.tool_choice.function.name)
    prompted = not body.continue_final_message if body.add_generation_prompt is None else body.add_generation_prompt
    return Conversation(
        messages=[_message(message) for message in body.messages],
        tools=[
            Tool(each.name, each.parameters, each.description, each.strict, f"tools[{index}].function.parameters")
            for index, each in enumerate(functions)
        ],
        tool_choice=choice,
        add_generation_prompt=prompted,
        continue_final_message=body.continue_final_message,
        variables=body.chat_template_kwargs,
        **thinking_switches(body.reasoning_effort),
    )


def _message(message: chat.Message) -> Message:
    return Message(
        role=template_role(message.role),
        content=join_parts(message.content, "\n"),
        name=message.name,
        thinking=message.reasoning_content or (message.reasoning if isinstance(message.reasoning, str) else None),
        calls=[
            Call(call.id, call.function.name, call_arguments(call.function.arguments)) for call in message.tool_calls
        ],
        call_id=message.tool_call_id,
    )


def _params(body: chat.ChatRequest | CompletionRequest, caller: Caller) -> GenerationParams:
    limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    return GenerationParams(
        body,
        caller,
        response_format_grammar(body),
        getattr(body, limit),
        n=body.n,
        logprob_token_ids=body.logprob_token_ids,
        prompt_logprobs=body.prompt_logprobs,
        add_special_tokens=body.add_special_tokens,
        field_names={"max_tokens": limit},
    )
