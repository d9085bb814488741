"""Writes a conversation for one chat template. What that cannot render becomes text in the format's spelling."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from engine.errors import RequestError
from engine.text.abilities import Json, find_abilities
from engine.text.chat import ChatTemplate
from engine.text.conversation import Call, Conversation, Message, Tool
from engine.text.markup import Rendered
from engine.text.order import in_accepted_order, with_results_in_place
from engine.text.thinking import ThinkingFormat
from engine.text.tools import listing
from engine.text.tools.formats import GENERIC, ID_PATTERN, named_format, shown_format

_THINKING_FIELDS = ("reasoning", "thinking", "thought")  # beside `reasoning_content`
_QUESTION = Conversation([Message("user", "Hi")])
_LONGEST_NAME = 1024  # of an earlier call, since each of its results repeats it


class HistoryWriter:
    def __init__(
        self,
        template: ChatTemplate,
        source: str | None,
        parser: str | None,
        thinking: ThinkingFormat | None,
        defaults: Mapping[str, Any],
    ) -> None:
        """`source` is that one of the model's templates which this writes for."""
        shown = shown_format(source)
        self.format = named_format(parser, shown)
        self._template = template
        self._source = source
        self._thinking = thinking
        self._defaults = defaults
        self._escape: Callable[[str], str] = template.markup.escaped
        self._fields = [name for name in _THINKING_FIELDS if re.search(rf"""\.{name}\b|['"]{name}['"]""", source or "")]
        can = find_abilities(lambda messages, tools: template.render(source, messages, tools, True, False, defaults))
        # The template's own way with tools is of use only if it is the format's, or the flag vouches for it.
        is_own = self.format.name != GENERIC.name and shown.name in (self.format.name, GENERIC.name)
        self.can = can._replace(tools=can.tools and is_own, calls=can.calls and is_own)
        self._in_system = self.format.tools_in_system and shown.tools_in_system
        self._has_result_role = self.can.calls or (self.format is shown and shown.result is None)
        if not self.can.calls:
            self.can = self.can._replace(orphans=self._has_result_role, user_after_result=True)

    def render(self, conversation: Conversation, variables: Mapping[str, Any]) -> Rendered:
        """Raises `RequestError`."""
        if any(len(call.name) > _LONGEST_NAME for message in conversation.messages for call in message.calls):
            raise RequestError(f"The name of an earlier call has more than {_LONGEST_NAME} characters.", "messages")
        try:
            return self._render(conversation, variables)
        except RequestError:
            tools = list(map(self._renderable, conversation.tools))
            if all(new is old for new, old in zip(tools, conversation.tools, strict=True)):
                raise
        return self._render(replace(conversation, tools=tools), variables)

    def _renderable(self, tool: Tool) -> Tool:
        """Templates walk through schemas, and trip over what their authors did not expect."""
        attempts: tuple[Callable[[Tool], Tool], ...] = (
            lambda tool: tool,
            listing.flattened,
            lambda tool: tool._replace(parameters=None),
        )
        for attempt in attempts:
            try:
                # Without the request's variables, whose size would count once for each tool.
                self._render(replace(_QUESTION, tools=[simpler := attempt(tool)]), self._defaults)
            except (RequestError, RecursionError):
                continue
            return simpler
        return tool

    def _render(self, conversation: Conversation, variables: Mapping[str, Any]) -> Rendered:
        try:
            messages, tools = self._inputs(conversation)
        except RecursionError:
            raise RequestError("A tool or a call is nested too deeply.", "messages") from None
        flags = conversation.add_generation_prompt, conversation.continue_final_message
        return self._template.render(self._source, messages, tools, *flags, variables)

    def _inputs(self, conversation: Conversation) -> tuple[list[Json], list[Json]]:
        tools, one_call = conversation.tools, self.can.calls and not self.format.separators
        # From here on a content is escaped, so that the format's own tokens can join it.
        messages = [replace(each, content=self._escape(each.content)) for each in conversation.messages]
        messages = self._with_texts(with_results_in_place(messages, one_call))
        if tools and not self.can.tools:
            if not messages or messages[0].role != "system":
                messages.insert(0, Message("system"))
            if not self._in_system:
                text = self._escape(listing.as_text(tools))
                messages[0] = _extended(messages[0], text, self.format.write([listing.EXAMPLE]))
        written = list(map(self._message, in_accepted_order(messages, self.can)))
        functions = [listing.as_function(tool, self.format) for tool in tools]
        if tools and self._in_system:
            written[0]["tools"] = json.dumps(functions, ensure_ascii=False)
        return written, [{"type": "function", "function": function} for function in functions if self.can.tools]

    def _with_texts(self, messages: Sequence[Message]) -> list[Message]:
        """Calls and results that the template cannot take become text."""
        written: list[Message] = []
        for are_results, run in groupby(messages, lambda message: message.role == "tool"):
            if are_results and not self._takes_result(written[-1] if written else None):
                # Results share a turn, as many templates want.
                results = ((self.format.result or "{}").format(message.content) for message in run)
                written.append(_extended(Message("user"), *results, self.format.advice))
            else:
                written += map(self._with_calls_as_text, run)
        return written

    def _with_calls_as_text(self, message: Message) -> Message:
        if self.can.calls or not message.calls:
            return message
        calls = self.format.write([self._call(call) for call in message.calls], self._escape)
        return replace(_extended(message, calls), calls=())

    def _takes_result(self, before: Message | None) -> bool:
        is_awaited = before is not None and (bool(before.calls) or before.role == "tool")
        return self._has_result_role and (is_awaited or self.can.orphans)

    def _message(self, message: Message) -> Json:
        content, thought, thinking = message.content, message.thinking, self._thinking
        if thinking and thinking.takes_asides and message.calls and content:
            content, thought = "", "\n\n".join(filter(None, [thought, content]))
        written: Json = {"role": message.role, "content": Rendered(content)}
        if message.name is not None:
            written["name"] = message.name
        if thought is not None:
            written |= dict.fromkeys(["reasoning_content", *self._fields], thought)
        if thought and thinking and thinking.as_block and re.search(thinking.sign, self._source or ""):
            written["content"] = [
                {"type": "thinking", "thinking": thought},
                {"type": "text", "text": written["content"]},
            ]
        if message.calls:
            written["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in map(self._call, message.calls)
            ]
        if message.call_id is not None:
            written["tool_call_id"] = self._id(message.call_id)
        return written

    def _call(self, call: Call) -> Call:
        arguments = call.arguments if isinstance(call.arguments, str) else dict(call.arguments)
        if isinstance(arguments, str) and self.format.layout != "json":  # these can spell only an object
            arguments = {"arguments": arguments}
        return Call(self._id(call.id), call.name, arguments)

    def _id(self, given: str) -> str:
        if not self.format.has_ids or re.fullmatch(ID_PATTERN, given):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def _extended(message: Message, *texts: str) -> Message:
    return replace(message, content="\n".join(filter(None, [message.content, *texts])))
