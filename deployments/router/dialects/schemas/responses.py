"""The request to /v1/responses."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from deployments.router.dialects.schemas.base import Fields, Items, LeftOut, at_most, by_type, refusal
from deployments.router.dialects.schemas.generation import (
    CHAT_ONLY,
    MAX_MESSAGES,
    MAX_TOOLS,
    NO_EFFECT,
    Effort,
    JsonSchema,
    Text,
    ThinkingOptions,
    ToolName,
)


class _Tool(Fields):
    name: ToolName
    description: str | None = None
    defer_loading: bool | None = Field(None, description=NO_EFFECT)


class FunctionTool(_Tool):
    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    strict: bool = Field(False, description="Refuse `parameters` that cannot be enforced in full.")


class InputFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _match_type(self) -> Self:
        for name in "syntax", "definition":
            if (self.type == "grammar") == (getattr(self, name) is None):
                raise refusal("It must be given if the type is grammar, and only then", name)
        return self


class CustomTool(_Tool):
    type: Literal["custom"]
    format: InputFormat = InputFormat(type="text")


_Member = FunctionTool | CustomTool


class Namespace(_Tool):
    type: Literal["namespace"]
    description: str = ""
    tools: Items[Annotated[_Member, by_type(_Member)]] = Field(max_length=MAX_TOOLS)


_AnyTool = FunctionTool | CustomTool | Namespace | LeftOut
Tools = Annotated[Items[Annotated[_AnyTool, by_type(_AnyTool)]], Field(max_length=MAX_TOOLS)]


class NamedTool(Fields):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: ToolName | None = None


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[NamedTool] = Field(max_length=MAX_TOOLS)


class _Item(Fields):
    id: Any = Field(None, description=NO_EFFECT)
    status: Any = Field(None, description=NO_EFFECT)


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class Thought(Fields):
    type: Literal["reasoning_text", "summary_text", "text"]
    text: str


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Items[Thought] = Field([])
    summary: Items[Thought] = Field([], description="Stands in for `content`.")


class _Call(_Item):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCall(_Call):
    type: Literal["function_call"]
    arguments: str = ""


class CustomCall(_Call):
    type: Literal["custom_tool_call"]
    input: str = ""


class CallOutput(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Text


class MoreTools(_Item):
    type: Literal["additional_tools"]
    role: Literal["developer"] = "developer"
    tools: Tools


Item = MessageItem | ReasoningItem | FunctionCall | CustomCall | CallOutput | MoreTools


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    definition: JsonSchema | None = Field(default=None, alias="schema")
    strict: bool | None = Field(default=None, description="Refuse a schema that cannot be enforced in full.")

    @model_validator(mode="after")
    def _match_type(self) -> Self:
        if (self.type == "json_schema") != (self.definition is not None):
            raise refusal("It must be given if the type is json_schema, and only then", "schema")
        return self


class TextOptions(Fields):
    format: TextFormat = TextFormat(type="text")


class Reasoning(Fields):
    effort: Effort | None = None
    summary: Any = Field(default=None, description="The thinking comes whole, and is never summarized.")


class ResponsesRequest(ThinkingOptions):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ThinkingOptions.unsupported,
        **CHAT_ONLY,
        "background": (False,),
        "context_management": ([],),
        "max_tokens": (),
        "prompt": (),
        "truncation": ("disabled",),
    }

    input: (
        str | Annotated[Items[Annotated[Item, by_type(Item, "message")]], Field(min_length=1, max_length=MAX_MESSAGES)]
    )
    instructions: str | None = None
    tools: Tools = Field([])
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: int | None = Field(None, ge=1, description="The context's end may come first.")
    include: Items[str] = Field([])
    metadata: Annotated[dict[str, str], at_most(16)] = Field({}, description="The reply repeats it.")
    store: bool = Field(False, description=NO_EFFECT)
    client_metadata: Any = Field(None, description=NO_EFFECT)

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, data: Any) -> Any:
        for name in "previous_response_id", "conversation":
            if isinstance(data, dict) and data.get(name) is not None:
                raise refusal("This server stores no responses. Send the whole conversation as input", name)
        return data

    @model_validator(mode="after")
    def _refuse_logprobs(self) -> Self:
        if "message.output_text.logprobs" in self.include:
            raise refusal("Only chat and completions report logprobs", "include")
        return self
