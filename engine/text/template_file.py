"""The chat template that `--chat-template` gives, as a file or as Jinja."""

import os
import re
from pathlib import Path

import jinja2
from transformers.utils.chat_template_utils import _compile_jinja_template

from engine.errors import StartupError
from engine.saved import read_text

_JSON_OBJECT = re.compile(r'\s*\{\s*"')
# Jinja would put these in every prompt. After text or an expression they may be meant, so there they stay.
_BLANK_LINES_AROUND = re.compile(r"\A\s*\n(?=[ \t]*\{[{%#])|(?<=[%#]\})\s+\Z")


def read_template(setting: str) -> str:
    """The template in the file that `setting` names, or `setting` itself if it is Jinja. Raises `StartupError`."""
    path = os.path.expanduser(setting)
    if _has_jinja(setting) and not os.path.exists(path):
        return _checked(setting, "--chat-template")
    return _BLANK_LINES_AROUND.sub("", _checked(read_text(Path(path)), setting))


def _checked(template: str, place: str) -> str:
    if not _has_jinja(template) or _JSON_OBJECT.match(template):  # either would render, but not as a conversation
        raise StartupError(f"{place} must hold a Jinja template, and not JSON or plain text.")
    try:
        _compile_jinja_template(template)
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"{place}, line {error.lineno}: not valid Jinja: {error.message}") from error
    return template


def _has_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
