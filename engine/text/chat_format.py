"""How one model's conversations are written, and how its replies are constrained and read."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.errors import RequestError, StartupError
from engine.grammar.spec import GrammarSpec
from engine.text import thinking
from engine.text.chat import ChatTemplate
from engine.text.conversation import Conversation
from engine.text.events import ReplyParser
from engine.text.history import HistoryWriter
from engine.text.markup import Rendered
from engine.text.reply import Reply
from engine.text.reply_grammar import reply_grammar
from engine.text.reply_parser import Parser
from engine.text.thinking import Stage
from engine.text.tools.formats import FORMATS, GENERIC, named_format, shown_format
from engine.vocabulary import Vocabulary

if TYPE_CHECKING:
    from engine.config import Config
    from engine.tokenizer_spec import TokenizerSpec

logger = logging.getLogger("forerun.text")

_SWITCHES = ("enable_thinking", "thinking")  # a template reads one of these
_EFFORTS = ("reasoning_effort", "thinking_effort")
_BY_TEMPLATE = (None, "", "hf")  # as the name of a parser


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


def check_chat_settings(config: Config, tokenizer: TokenizerSpec) -> None:
    """Logs the formats that the model gets. Raises `StartupError`."""
    if config.reasoning_parser not in (*_BY_TEMPLATE, *thinking.PARSERS):
        known = ", ".join(thinking.PARSERS)
        raise StartupError(f"--reasoning-parser {config.reasoning_parser!r} is unknown. Leave it out, or use: {known}.")
    template = ChatTemplate(tokenizer)
    if name := template.reserved(config.default_chat_template_kwargs or {}):
        raise StartupError(f"--default-chat-template-kwargs cannot set {name}.")
    parser, parsers = config.tool_call_parser, sorted({name for row in FORMATS for name in row.parsers})
    if parser not in (*_BY_TEMPLATE, *parsers):
        logger.warning("--tool-call-parser %r is none of %s, so the chat template decides.", parser, ", ".join(parsers))
    calls = named_format(parser, shown_format(template.for_tools))
    thoughts = thinking.thinking_format(template.plain, config.reasoning_parser)
    logger.info("Formats: %s for tool calls, and %s for thinking.", calls.name, thoughts.name if thoughts else "none")


class ChatFormat:
    """Thread-safe."""

    def __init__(self, tokenizer: TokenizerSpec, vocabulary: Vocabulary, config: Config) -> None:
        template = ChatTemplate(tokenizer)
        self._defaults = config.default_chat_template_kwargs or {}
        self._thinking = thinking.thinking_format(template.plain, config.reasoning_parser)
        self.can_think = self._thinking is not None
        writers = {
            source: HistoryWriter(template, source, config.tool_call_parser, self._thinking, self._defaults)
            for source in {template.plain, template.for_tools}
        }
        self._plain, self.for_tools = writers[template.plain], writers[template.for_tools]
        if template.plain and self.for_tools.format.name == GENERIC.name:  # a template for tools may insist on them
            self.for_tools = self._plain
        self._switch, self._effort = (
            next((name for name in names if name in template.variables), names[0]) for names in (_SWITCHES, _EFFORTS)
        )
        self._special = {t: vocabulary.token_bytes[t].decode(errors="replace") for t in sorted(vocabulary.special_ids)}
        self._think_tokens = self._special_tokens(self._thinking.tags if self._thinking else ())

    def render(self, conversation: Conversation) -> Rendered:
        """Raises `RequestError`."""
        writer = self.for_tools if conversation.tools else self._plain
        prompt = writer.render(conversation, self._variables(conversation))
        thoughts = self._thinking if writer.format.blank_thoughts else None
        # With thinking off, the template writes them itself.
        if (
            thoughts
            and any(each.calls for each in conversation.messages)
            and not prompt.rstrip().endswith(thoughts.closing)
        ):
            blank = f"{thoughts.opening}\n\n{thoughts.closing}"
            messages = [
                replace(each, content=f"{blank}\n{each.content}".rstrip()) if each.calls else each
                for each in conversation.messages
            ]
            prompt = writer.render(replace(conversation, messages=messages), self._variables(conversation))
        return Rendered(prompt + self._empty_thinking(conversation, prompt))

    def prepare(self, conversation: Conversation, answer: GrammarSpec | None, skip_special: bool) -> Prepared:
        """`answer` holds a reply that calls nothing. Raises `RequestError`."""
        tools, calls = conversation.tools, self.for_tools.format
        choice = conversation.tool_choice if tools else "auto"
        reply = Reply(calls, tools, choice, conversation.parallel_calls, answer)
        prompt = self.render(conversation)
        marks = None
        if thoughts := self._thinking:
            stage = self._stage(thoughts, conversation, prompt)
            markup = (thoughts.reserved or thoughts.tags) if self._think_tokens else ()
            # Inside a document a tag's text is a value, and the grammar has counted it.
            strays = () if answer else thoughts.wrappers + (markup if skip_special and not tools else ())
            if conversation.continue_final_message or prompt.endswith(thoughts.answer_headers):
                thoughts = replace(thoughts, answer_headers=())  # the prompt has the answer's header already
            reply = replace(reply, thinking=thoughts, stage=stage, markup=markup, strays=strays)
            if reply.may_think:
                marks = ThinkingMarks(thoughts.opening, thoughts.closing, stage is Stage.THINKING)
        shown = self._think_tokens + (self._special_tokens([*calls.texts, *reply.names]) if tools else ())
        return Prepared(prompt, reply_grammar(reply), tuple(dict.fromkeys(shown)), marks, partial(Parser, reply))

    def _special_tokens(self, texts: Iterable[str]) -> tuple[int, ...]:
        """By the same rule as the grammar, which allows those that its texts spell."""
        joined = "\0".join(texts)
        return tuple(token for token, text in self._special.items() if text in joined)

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        asked = {self._switch: conversation.thinking, self._effort: conversation.effort}
        return {**self._defaults, **{k: v for k, v in asked.items() if v is not None}, **conversation.variables}

    def _stage(self, thoughts: thinking.ThinkingFormat, conversation: Conversation, prompt: str) -> Stage:
        continued = conversation.messages[-1].content if conversation.continue_final_message else None
        stage = thoughts.first_stage(prompt, continued)
        variables = self._variables(conversation)
        declined = not thoughts.unswitched and False in (variables.get(self._switch), variables.get(_SWITCHES[0]))
        return Stage.ANSWERING if stage is Stage.BEFORE and declined else stage

    def _empty_thinking(self, conversation: Conversation, prompt: str) -> str:
        """What ends the thinking before it starts, if the request wants none and the template has not seen to it."""
        thoughts = self._thinking
        if thoughts is None or conversation.thinking is not False or conversation.continue_final_message:
            return ""
        if conversation.variables.get(self._switch):
            raise RequestError(f"Thinking cannot be off while `{self._switch}` turns it on.", "reasoning_effort")
        stage = thoughts.first_stage(prompt, None) if conversation.add_generation_prompt else None
        if stage is Stage.THINKING:
            return "\n" * prompt.endswith("\n") + thoughts.closing + thoughts.gap
        if stage is Stage.BEFORE and thoughts.unswitched:
            header = thoughts.answer_headers[0] if thoughts.answer_headers and not conversation.tools else ""
            return thoughts.opening + thoughts.closing + header
        return ""
