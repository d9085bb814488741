"""Loads the model's tokenizer, with the chat template that the configuration asks for."""

import os
import re
from pathlib import Path

import jinja2
from transformers import AutoTokenizer, TokenizersBackend
from transformers.utils.chat_template_utils import _compile_jinja_template

from engine.config import Config
from engine.errors import StartupError

_JSON_OBJECT = re.compile(r'\s*\{\s*"')


def load_tokenizer(config: Config) -> TokenizersBackend:
    """The tokenizer of `config`. Raises `StartupError`."""
    source = config.tokenizer or config.model
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            os.path.expanduser(source),
            revision=None if config.tokenizer else config.revision,  # a revision belongs to the model's repository
            cache_dir=config.download_dir,
            trust_remote_code=False,
            mistral_format=False,  # take tokenizer.json even where `mistral-common` is installed
        )
    except Exception as error:  # transformers, the hub and the Rust parser each raise their own kinds
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise StartupError(f"The tokenizer of {source} cannot be loaded: {cause}") from error
    if not isinstance(tokenizer, TokenizersBackend) or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise StartupError(f"{source} has no tokenizer.json; name a model that has one with --tokenizer.")
    if config.chat_template is not None:
        tokenizer.chat_template = _read_template(config.chat_template)
    return tokenizer


def _read_template(setting: str) -> str:
    """The template in the file that `setting` names, or `setting` itself if it is Jinja."""
    template = setting
    path = os.path.expanduser(setting)
    if os.path.exists(path) or not _has_jinja(setting):
        try:
            template = Path(path).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise StartupError(f"The chat template file {setting} cannot be read: {cause}.") from error
    if not _has_jinja(template) or _JSON_OBJECT.match(template):  # either would render, but not as a conversation
        raise StartupError(f"The chat template file {setting} must hold a Jinja template, and not JSON or plain text.")
    try:
        _compile_jinja_template(template)
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"The chat template has an error in line {error.lineno}: {error.message}") from error
    return template


def _has_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
