"""A model's folder after an editor, a broken download or a clone without Git LFS."""

import json
import re

import pytest

from engine.checkpoint.files import fetch_weights
from engine.config import Config
from engine.errors import StartupError
from engine.resolve import resolve
from engine.text.tokenizer import load_tokenizer
from test_support.models import CHATML, write_tiny_model

JSON_FILES = (
    *("config.json", "generation_config.json", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)
FILES = (*JSON_FILES, "chat_template.jinja")


@pytest.fixture
def folder(tmp_path):
    write_tiny_model(tmp_path, shards=2, chat_template=None)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.3}')
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "<|im_end|>"}')
    (tmp_path / "chat_template.jinja").write_text(CHATML)
    for name in JSON_FILES:
        content = json.loads((tmp_path / name).read_bytes())
        (tmp_path / name).write_text(json.dumps(content, indent=1, ensure_ascii=False), "utf-8")
    return tmp_path


def read(folder):
    config = Config(str(folder))
    plan, messages = resolve(config), [{"role": "user", "content": "Hello é 日本"}]
    return plan, fetch_weights(plan.target, None), load_tokenizer(config).apply_chat_template(messages)["input_ids"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing(folder, encoding):
    expected = read(folder)
    for name in reversed(FILES):
        text = (folder / name).read_text("utf-8")
        (folder / name).write_text(f"\n{text}\n\n" if name in JSON_FILES else text, encoding, newline="\r\n")
        assert read(folder) == expected, name


@pytest.mark.parametrize("name", FILES)
def test_a_git_lfs_pointer_is_named(folder, name):
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(StartupError, match=re.escape(f"{folder / name} is a Git LFS pointer")):
        read(folder)


@pytest.mark.parametrize("kept", [0, 12])
@pytest.mark.parametrize("name", JSON_FILES)
def test_a_truncated_file_is_named(folder, name, kept):
    (folder / name).write_bytes((folder / name).read_bytes()[:kept])
    with pytest.raises(StartupError, match=re.escape(f"{folder / name}, line {2 if kept else 1}: truncated")):
        read(folder)


@pytest.mark.parametrize(("line", "cause"), [(b"// a comment", "not JSON"), (b'"caf\xe9": 1,', "not UTF-8")])
@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_a_bad_line_is_named(folder, name, line, cause):
    (folder / name).write_bytes(b"\xef\xbb\xbf{\r\n\r\n" + line + (folder / name).read_bytes()[1:])
    with pytest.raises(StartupError, match=re.escape(f"{folder / name}, line 3: {cause}")):
        read(folder)
