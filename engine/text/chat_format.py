"""How one model's conversations are written, and how its replies are constrained and read."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.errors import RequestError
from engine.grammar.spec import GrammarSpec
from engine.text import thinking
from engine.text.chat import ChatTemplate
from engine.text.conversation import Conversation, Message, Tool
from engine.text.events import Content, Event, ReplyParser, Thinking
from engine.text.markup import Rendered
from engine.text.tools import ToolCallParser, ToolFormat, pick_format, tools_grammar
from engine.vocabulary import Vocabulary

if TYPE_CHECKING:
    from engine.config import Config
    from engine.tokenizer_spec import TokenizerSpec

Json = dict[str, Any]


class ThinkingMarks(NamedTuple):
    """The texts around thinking."""

    opening: str
    closing: str
    is_open: bool  # the prompt ends inside thinking


@dataclass(frozen=True)
class Prepared:
    """A conversation's prompt, and the rules of the reply to it."""

    prompt: Rendered
    grammar: GrammarSpec | None
    shown_tokens: tuple[int, ...]  # special tokens that the parser must see
    marks: ThinkingMarks | None  # None if this reply cannot think
    new_parser: Callable[[], ReplyParser]


class ChatFormat:
    """Thread-safe."""

    def __init__(self, tokenizer: TokenizerSpec, vocabulary: Vocabulary, config: Config) -> None:
        self._vocabulary = vocabulary
        self._template = ChatTemplate(tokenizer)
        self._tool_format = pick_format(self._template.for_tools)
        self.can_think = thinking.can_think(self._template.plain)
        self._think_tags = self._special_tokens(thinking.OPENING + thinking.CLOSING)
        self._call_tags = self._special_tokens(self._tool_format.lead + self._tool_format.describe_calls([("", "")]))

    def render(self, conversation: Conversation) -> Rendered:
        """Raises `RequestError`."""
        tools, template = conversation.tools, self._template
        tool_format = pick_format(template.for_tools if tools else template.plain)  # only one of them may know calls
        if tool_format.native:
            messages = [_native_message(message) for message in conversation.messages]
        else:
            messages = _plain_messages(conversation.messages, tools, tool_format)
        return template.render(
            messages,
            [_native_tool(tool, tool_format) for tool in tools] if tool_format.native else [],
            conversation.add_generation_prompt,
            conversation.continue_final_message,
            _variables(conversation),
        )

    def prepare(self, conversation: Conversation, answer: GrammarSpec | None, skip_special: bool) -> Prepared:
        """`answer` holds a reply that calls nothing. Raises `RequestError`."""
        tools, grammar = conversation.tools, answer
        if tools:
            markup = (thinking.OPENING, thinking.CLOSING) if self._think_tags else ()
            choice, parallel = conversation.tool_choice, conversation.parallel_calls
            grammar = tools_grammar(self._tool_format, tools, choice, parallel, answer, markup)
        prompt = self.render(conversation)
        stage = _thinking_stage(conversation, prompt) if self.can_think else None
        is_open = stage is thinking.Stage.THINKING
        if conversation.thinking is False and is_open and not conversation.continue_final_message:
            raise RequestError("The chat template makes the model think, so that cannot be off.", "reasoning_effort")
        if grammar and stage:
            grammar = thinking.after_thinking(grammar, stage, self._is_distinct(tools, answer))
        # Inside a document a tag's text is a value, and the grammar has counted it.
        drops_strays = bool(self._think_tags) and skip_special and answer is None and not tools

        def new_parser() -> ReplyParser:
            calls = ToolCallParser(self._tool_format, tools, has_answer=answer is not None) if tools else None
            return _Parser(thinking.ThinkingParser(stage, drops_strays) if stage else None, calls)

        shown = (self._think_tags if stage else ()) + (self._call_tags if tools else ())
        may_think = stage not in (None, thinking.Stage.ANSWERING)
        marks = ThinkingMarks(thinking.OPENING, thinking.CLOSING, is_open) if may_think else None
        return Prepared(prompt, grammar, shown, marks, new_parser)

    def _special_tokens(self, text: str) -> tuple[int, ...]:
        return tuple(token for token in self._vocabulary.encode(text) if token in self._vocabulary.special_ids)

    def _is_distinct(self, tools: Sequence[Tool], answer: GrammarSpec | None) -> bool:
        """Whether thinking cannot pass for a document or a call: JSON and a call's tag begin in another way."""
        is_json = answer is None or answer.as_part().get("type") == "json_schema"
        return is_json and (not tools or bool(self._tool_format.opening))


class _Parser:
    def __init__(self, thoughts: thinking.ThinkingParser | None, calls: ToolCallParser | None) -> None:
        self._thoughts = thoughts
        self._calls = calls

    @property
    def is_thinking(self) -> bool:
        return self._thoughts is not None and self._thoughts.stage is thinking.Stage.THINKING

    def feed(self, text: str, last: bool) -> list[Event]:
        thought, answer = self._thoughts.feed(text, last) if self._thoughts else ("", text)
        events: list[Event] = [Thinking(thought)] if thought else []
        if self._calls is None:
            return [*events, Content(answer)] if answer else events
        return [*events, *self._calls.feed(answer), *(self._calls.finish() if last else [])]


def _variables(conversation: Conversation) -> Json:
    switch = {} if conversation.thinking is None else {"enable_thinking": conversation.thinking}
    effort = {"reasoning_effort": conversation.effort} if conversation.effort else {}
    return {**switch, **effort, **conversation.variables}


def _thinking_stage(conversation: Conversation, prompt: str) -> thinking.Stage:
    continued = conversation.messages[-1].content if conversation.continue_final_message else None
    stage = thinking.first_stage(prompt, continued)
    declined = _variables(conversation).get("enable_thinking") is False
    return thinking.Stage.ANSWERING if stage is thinking.Stage.BEFORE and declined else stage


def _text_message(message: Message) -> Json:
    extras = {"name": message.name, "reasoning_content": message.thinking}
    return {"role": message.role, "content": message.content} | {k: v for k, v in extras.items() if v is not None}


def _native_message(message: Message) -> Json:
    native = _text_message(message)
    if message.calls:
        native["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
    if message.call_id is not None:
        native["tool_call_id"] = message.call_id
    return native


def _native_tool(tool: Tool, tool_format: ToolFormat) -> Json:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    if not tool_format.type_lists:
        parameters = _without_type_lists(parameters)
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _without_type_lists(schema: Any) -> Any:
    """The same schema, with `anyOf` for each list of types in it and in its members."""
    if not isinstance(schema, Mapping):
        return schema
    keywords = {keyword: _without_type_lists(value) for keyword, value in schema.items()}
    if isinstance(keywords.get("type"), list):
        types = keywords.pop("type")
        keywords.setdefault("anyOf", [{"type": name} for name in types])
    return keywords


def _plain_messages(messages: Sequence[Message], tools: Sequence[Tool], tool_format: ToolFormat) -> list[Json]:
    """For a template that knows nothing of tools: they, their calls and their results all become text."""
    turns: list[tuple[Json, list[str]]] = []
    for before, message in zip([None, *messages], messages, strict=False):
        plain = _text_message(message)
        if message.role != "tool":
            calls = [(call.name, json.dumps(call.arguments, ensure_ascii=False)) for call in message.calls]
            turns.append((plain, [message.content, tool_format.describe_calls(calls)]))
            continue
        # Results share a turn, since many templates want turns to alternate.
        if before is None or before.role != "tool":
            turns.append(({"role": "user"}, []))
        turns[-1][1].append(tool_format.describe_result(message.content))
    if tools:
        if turns[0][0]["role"] != "system":
            turns.insert(0, ({"role": "system"}, []))
        turns[0][1].append(tool_format.describe_tools(tools))
    return [plain | {"content": "\n".join(filter(None, texts))} for plain, texts in turns]
