"""The request to /v1/chat/completions."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from deployments.router.dialects.schemas.base import Fields, Items, refusal
from deployments.router.dialects.schemas.generation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    MAX_TOP_LOGPROBS,
    NO_EFFECT,
    Effort,
    GenerationRequest,
    Text,
    ThinkingOptions,
    ToolName,
)


class FunctionCall(Fields):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Fields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"audio": (), "function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: str | None = None
    reasoning: Any = Field(None, description="The thinking, if it is a string.")
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] = Field([])
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _match_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise refusal(f"A {self.role} message needs it", "content")
        if self.role != "assistant" and self.tool_calls:
            raise refusal("Only an assistant message can have them", "tool_calls")
        return self


class FunctionName(Fields):
    name: ToolName


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(False, description="Refuse `parameters` that cannot be enforced in full.")


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatFields(Fields):
    """What the chat template sees."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "chat_template": (),
        "documents": ([],),
        "mm_processor_kwargs": ({},),
    }

    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    add_generation_prompt: bool | None = Field(None, description="Default: true, unless continue_final_message is.")
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})
    add_special_tokens: bool = False
    reasoning_effort: Effort | None = Field(None, description="`none` turns thinking off, and any other on.")

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.add_generation_prompt and self.continue_final_message:
            raise refusal("It cannot be true together with add_generation_prompt", "continue_final_message")
        if not self.tools and self.tool_choice not in ("auto", "none"):
            raise refusal("It needs tools to choose from", "tool_choice")
        if self.reasoning_effort == "none" and self.chat_template_kwargs.get("enable_thinking"):
            raise refusal("It cannot be none together with enable_thinking", "reasoning_effort")
        return self


class ChatRequest(GenerationRequest, ThinkingOptions, ChatFields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationRequest.unsupported,
        **ChatFields.unsupported,
        "audio": (),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    max_tokens: int | None = Field(None, ge=1, description="Default: the rest of the context.")
    max_completion_tokens: int | None = Field(None, ge=1, description="Wins over max_tokens.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    parallel_tool_calls: bool = True
    store: bool = Field(False, description=NO_EFFECT)

    @model_validator(mode="after")
    def _need_logprobs(self) -> Self:
        for name in "top_logprobs", "logprob_token_ids":
            if getattr(self, name) and not self.logprobs:
                raise refusal("It needs logprobs to be true", name)
        return self
