"""The requests to Anthropic's /v1/messages."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from deployments.router.dialects.schemas.base import Fields, Items, LeftOut, by_type, refusal
from deployments.router.dialects.schemas.generation import (
    CHAT_ONLY,
    MAX_MESSAGES,
    MAX_TOOLS,
    NO_EFFECT,
    Count,
    Effort,
    JsonSchema,
    Stops,
    ThinkingOptions,
    ToolName,
)


class _Block(Fields):
    cache_control: Any = Field(None, description="Every prefix is cached anyway.")


class CustomTool(_Block):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = Field(False, description="Refuse an `input_schema` that cannot be enforced in full.")
    defer_loading: bool = Field(False, description=NO_EFFECT)
    eager_input_streaming: bool = Field(True, description=NO_EFFECT)


_AnyTool = CustomTool | LeftOut
AnyTool = Annotated[_AnyTool, by_type(_AnyTool, "custom")]


class TextBlock(_Block):
    type: Literal["text"]
    text: str


class ThinkingBlock(_Block):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class RedactedThinking(_Block):
    type: Literal["redacted_thinking"]
    data: str = Field("", description="Only its maker can read it.")


class ToolUse(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class FoundTool(_Block):
    type: Literal["tool_reference"]
    tool_name: str


_Result = TextBlock | FoundTool


class ToolResult(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[_Result, by_type(_Result)]] = ""
    is_error: bool = False


class ToolReference(Fields):
    type: Literal["tool_reference"]
    name: str


class ToolDefinition(Fields):
    type: Literal["tool_definition"]
    definition: AnyTool


_Changed = ToolReference | ToolDefinition


class ToolChange(_Block):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[_Changed, by_type(_Changed)]


Block = TextBlock | ThinkingBlock | RedactedThinking | ToolUse | ToolResult | ToolChange
_ROLES = {ThinkingBlock: "assistant", RedactedThinking: "assistant", ToolUse: "assistant", ToolResult: "user"}


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[Block, by_type(Block)]]

    @property
    def blocks(self) -> list[Block]:
        return (
            [TextBlock.model_construct(type="text", text=self.content)]
            if isinstance(self.content, str)
            else self.content
        )

    @model_validator(mode="after")
    def _match_role(self) -> Self:
        for block in self.blocks:
            if (role := _ROLES.get(type(block), self.role)) != self.role:
                raise refusal(f"A {block.type} block needs the role {role}", "content")
        return self


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _match_type(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise refusal("It must be given if the type is tool, and only then", "name")
        return self


class Thinking(Fields):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Count | None = None
    display: str = Field(default="summarized", description="`omitted` moves the thinking into its signature.")


class OutputFormat(Fields):
    type: Literal["json_schema"]
    definition: JsonSchema = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(ThinkingOptions):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ThinkingOptions.unsupported,
        **CHAT_ONLY,
        "container": (),
        "mcp_servers": ([],),
        "parallel_tool_calls": (True,),
    }

    messages: Items[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | Items[TextBlock] = ""
    max_tokens: int | None = Field(None, ge=1, description="The context's end may come first.")
    stop_sequences: Stops = Field([])
    tools: Items[AnyTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="adaptive")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(None, description="The older place of `output_config.format`.")
    cache_control: Any = Field(None, description="Every prefix is cached anyway.")
    context_management: Any = Field(None, description=NO_EFFECT)

    @model_validator(mode="after")
    def _take_one_of_each(self) -> Self:
        if self.stop and self.stop_sequences:
            raise refusal("Give either it or stop_sequences", "stop")
        if self.thinking_token_budget is not None and self.thinking.budget_tokens is not None:
            raise refusal("Give either it or thinking.budget_tokens", "thinking_token_budget")
        return self
