"""Loads the model's tokenizer, with the chat template that the configuration asks for."""

import tempfile
from pathlib import Path

from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig, TokenizersBackend

from engine.checkpoint.files import CONFIG, ModelFiles
from engine.config import Config
from engine.errors import StartupError
from engine.saved import read_json_object, read_text
from engine.text.template_file import read_template

_TOKENIZER_CONFIG = "tokenizer_config.json"
_TEXT_FILES = (
    *(CONFIG, "tokenizer.json", _TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja"),
    *("additional_chat_templates/default.jinja", "additional_chat_templates/tool_use.jinja"),
)
_SENTENCEPIECE = "tokenizer.model"


def load_tokenizer(config: Config, model: ModelFiles | None = None) -> TokenizersBackend:
    """`model` is the files of `config.model`, if they are located already. Raises `StartupError`."""
    if config.tokenizer:  # --revision belongs to the model's repository
        files = ModelFiles.locate(config.tokenizer, None, config.download_dir, known_by=_TOKENIZER_CONFIG)
    else:
        files = model or ModelFiles.locate(config.model, config.revision, config.download_dir)
    with tempfile.TemporaryDirectory(prefix="forerun-") as folder:
        _copy(files, Path(folder))
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                folder,
                config=_tokenizer_choice(files),
                trust_remote_code=False,
                mistral_format=False,  # take tokenizer.json even where `mistral-common` is installed
            )
        except Exception as error:  # transformers and the Rust parser each raise their own kinds
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__).replace(folder, files.source)
            raise StartupError(f"The tokenizer of {files.source} cannot be loaded: {cause}") from error
    if not isinstance(tokenizer, TokenizersBackend) or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise StartupError(f"{files.source} has no tokenizer.json; name a model that has one with --tokenizer.")
    if config.chat_template is not None:
        tokenizer.chat_template = read_template(config.chat_template)
    return tokenizer


def _copy(files: ModelFiles, folder: Path) -> None:
    """transformers takes a hub's error for a missing file, reads only plain UTF-8, and names no file that is broken."""
    for name in _TEXT_FILES:
        if path := files.find(name):
            if name.endswith(".json"):
                read_json_object(path)
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(read_text(path), encoding="utf-8")
    if path := files.find(_SENTENCEPIECE):
        (folder / _SENTENCEPIECE).symlink_to(path.absolute())


def _tokenizer_choice(files: ModelFiles) -> PreTrainedConfig | None:
    """The part of config.json that picks the tokenizer's class. transformers may refuse the rest, which we serve."""
    stored = files.read_json(CONFIG) or {}
    if stored.get("model_type") not in CONFIG_MAPPING:
        return None
    kept = {key: stored[key] for key in ("model_type", "model_name", "tokenizer_class") if key in stored}
    return AutoConfig.for_model(**kept, name_or_path=files.source)
