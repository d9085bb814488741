"""Renders a conversation with the model's chat template, in transformers' Jinja sandbox."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jinja2.meta
from transformers.utils.chat_template_utils import _compile_jinja_template, render_jinja_template

from engine.errors import RequestError
from engine.text.markup import Markup, Rendered

if TYPE_CHECKING:
    from engine.tokenizer_spec import TokenizerSpec

_LONGEST_CAUSE = 300  # a template's error may quote the whole conversation


class ChatTemplate:
    def __init__(self, tokenizer: TokenizerSpec) -> None:
        named = tokenizer.chat_template
        templates = named if isinstance(named, dict) else {"default": named}
        self.plain: str | None = templates.get("default")
        self.for_tools: str | None = templates.get("tool_use", self.plain)
        self._special_tokens: dict[str, Any] = dict(tokenizer.special_tokens_map)
        self._reserved = {"self", "messages", *inspect.signature(render_jinja_template).parameters}
        self.markup = Markup(tokenizer)

    @cached_property
    def variables(self) -> set[str]:
        """The names that the templates read."""
        names: set[str] = set()
        for source in filter(None, {self.plain, self.for_tools}):
            with contextlib.suppress(jinja2.TemplateError):  # each request is told of it
                names |= jinja2.meta.find_undeclared_variables(
                    _compile_jinja_template(source).environment.parse(source)
                )
        return names

    def reserved(self, names: Iterable[str]) -> str | None:
        """The first of these variables that only the server may set."""
        return next((name for name in names if name in self._reserved or name in self._special_tokens), None)

    def render(
        self,
        template: str | None,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: Mapping[str, Any],
    ) -> Rendered:
        """Text for `PromptEncoder`, in which only the template can have written a special token.

        `template` is `plain` or `for_tools`. Raises `RequestError`.
        """
        if template is None:
            raise RequestError("This model has no chat template; start the server with --chat-template.", "messages")
        if name := self.reserved(variables):
            raise RequestError(f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
        try:
            rendered = render_jinja_template(
                conversations=[self.markup.escaped(messages)],
                tools=self.markup.escaped(tools) if tools else None,
                chat_template=template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **self._special_tokens,
                **self.markup.escaped(dict(variables)),
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = str(error)[:_LONGEST_CAUSE]
            raise RequestError(f"The chat template cannot render these messages: {cause}", "messages") from error
        return self.markup.rendered(rendered[0][0])  # the texts come first, one for each conversation
