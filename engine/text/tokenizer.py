"""Loads the model's tokenizer, with the chat template that the configuration asks for."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig, TokenizersBackend

from engine.config import Config
from engine.errors import StartupError
from engine.saved import read_head, read_json_object, read_text
from engine.text.template_file import read_template

# What transformers reads of a folder.
_FILES = (
    *("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)


def load_tokenizer(config: Config) -> TokenizersBackend:
    """The tokenizer of `config`. Raises `StartupError`."""
    source = config.tokenizer or config.model
    revision = None if config.tokenizer else config.revision  # a revision belongs to the model's repository
    options = {"revision": revision, "cache_dir": config.download_dir}
    with _in_plain_utf8(os.path.expanduser(source)) as place:
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                place,
                config=_tokenizer_choice(source, place, options),
                trust_remote_code=False,
                mistral_format=False,  # take tokenizer.json even where `mistral-common` is installed
                **options,
            )
        except Exception as error:  # transformers, the hub and the Rust parser each raise their own kinds
            _name_broken_file(os.path.expanduser(source))
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise StartupError(f"The tokenizer of {source} cannot be loaded: {cause}") from error
    if not isinstance(tokenizer, TokenizersBackend) or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise StartupError(f"{source} has no tokenizer.json; name a model that has one with --tokenizer.")
    if config.chat_template is not None:
        tokenizer.chat_template = read_template(config.chat_template)
    return tokenizer


def _tokenizer_choice(source: str, place: str, options: dict[str, Any]) -> PreTrainedConfig | None:
    """The part of config.json that picks the tokenizer's class. transformers may refuse the rest, which we serve."""
    stored, _ = PreTrainedConfig.get_config_dict(place, **options)
    if stored.get("model_type") not in CONFIG_MAPPING:
        return None
    kept = {key: stored[key] for key in ("model_type", "model_name", "tokenizer_class") if key in stored}
    return AutoConfig.for_model(**kept, name_or_path=source)


@contextlib.contextmanager
def _in_plain_utf8(source: str) -> Iterator[str]:
    """`source`, or a copy of its files if one has a byte-order mark, which transformers refuses or puts in prompts."""
    paths = _files(source)
    if {json.detect_encoding(read_head(path)) for path in paths} <= {"utf-8"}:
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="forerun-") as folder:
        for path in paths:
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(read_text(path), encoding="utf-8")
        yield folder


def _name_broken_file(source: str) -> None:
    """The libraries' errors do not say which file they were reading."""
    for path in _files(source):
        (read_json_object if path.suffix == ".json" else read_text)(path)


def _files(source: str) -> list[Path]:
    """Empty for a hub name."""
    return [path for pattern in _FILES for path in Path(source).glob(pattern) if path.is_file()]
