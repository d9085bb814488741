"""Renders a conversation with the model's chat template, in transformers' Jinja sandbox."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from transformers.utils.chat_template_utils import render_jinja_template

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
        self._markup = Markup(tokenizer)

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: dict[str, Any],
    ) -> Rendered:
        """Text for `PromptEncoder`, in which only the template can have written a special token.

        `variables` are the request's own. Raises `RequestError`.
        """
        template = self.for_tools if tools else self.plain
        if template is None:
            raise RequestError("This model has no chat template; start the server with --chat-template.", "messages")
        for name in variables:
            if name in self._reserved or name in self._special_tokens:
                raise RequestError(f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
        try:
            rendered = render_jinja_template(
                conversations=[self._markup.escaped(messages)],
                tools=self._markup.escaped(tools) if tools else None,
                chat_template=template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **self._special_tokens,
                **self._markup.escaped(variables),
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = str(error)[:_LONGEST_CAUSE]
            raise RequestError(f"The chat template cannot render these messages: {cause}", "messages") from error
        return self._markup.rendered(rendered[0][0])  # the texts come first, one for each conversation
