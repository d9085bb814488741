"""`--config`, as people save and mistype it."""

import traceback

import pytest

from deployments.settings.reading import read_flags
from engine.config import Config, SpeculativeConfig
from engine.errors import StartupError

SECRET = "hunter2"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "flags.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_flags({"model": "m", "config": str(tmp_path / "flags.yaml")})[0]

    return read


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "  \r\n\r\n"])
def test_a_byte_order_mark_line_ends_and_blank_lines_change_nothing(read, end):
    lines = ["\ufeff", "---", "# flags", "seed: 3", "speculative-config:", "  method: ngram", "  adaptive: no", ""]
    assert read(end.join(lines)) == Config("m", seed=3, speculative_config=SpeculativeConfig("ngram", adaptive=False))


@pytest.mark.parametrize("content", ["", "\ufeff\r\n", "# nothing\n", "---\n", "seed: null"])
def test_a_file_may_set_nothing(read, content):
    assert read(content) == Config("m")


def test_a_word_means_what_it_does_on_the_command_line(read):
    config = read("revision: 0123\nserved-model-name: [1.10, no, 2024-06-01]\nseed: 010\nenforce-eager: yes")
    assert config == Config(
        "m", revision="0123", served_model_name=("1.10", "no", "2024-06-01"), seed=10, enforce_eager=True
    )
    assert read("hf-overrides: {rope_theta: 1e6, head_dim: 8}").hf_overrides == {"rope_theta": 1e6, "head_dim": 8}


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b"revision: [", "line 3: not valid YAML"),
        (b"\tport: 1", r"line 3: not valid YAML \(found character '\\t'"),
        (b"revision: caf\xe9", "line 3: not UTF-8"),
        (b"revision: a\x1a", "line 3: a control character"),
        (b"max-num-seq: 3", "line 3: unknown setting max-num-seq; the nearest is max-num-seqs"),
        (b"block-size: 2", "line 3: its key stands twice, first in line 1"),
        (b"block_size: 2", "line 3: block_size is given twice"),
        (b"speculative-config:\r\n  method: ngram\r\n  method: none", "line 5: its key stands twice, first in line 4"),
        (b"""speculative-config: '{"method": "ngram", "method": "none"}'""", "the key 'method' stands twice"),
        (b"enforce-eager:", "line 3: enforce-eager has no value"),
        (b"hf-overrides: {a: 2024-13-45}", "line 3: a value is not of the type"),
        (b"---\r\nseed: 1", "line 3: not valid YAML .*another document"),
        (b"seed: !!python/object/apply:int [1]", "--seed should be a valid integer"),
        (b"max-num-seqs: true", "--max-num-seqs should be a valid integer, not 'true'"),
        (b"config: other.yaml", "another config file"),
        pytest.param(b"seed: " + b"[" * 600, "nested too deeply", id="deep"),
    ],
)
def test_a_fault_is_one_sentence_that_says_where(read, line, complaint):
    with pytest.raises(StartupError, match=complaint) as error:
        read(b"block-size: 1\r\n\r\n" + line)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    "content",
    [
        *(f"api_key: {sign}%s" for sign in ("*", "!", "!a!", "&", "#", "@", "'", '"\\q', "|")),
        "api_key: %s: 1",
        "api_key: %s\napi_key: %s",
        "api_key: %s\n  port: 1",
        "api_key: {%s: 1, %s: 2}",
        "api_key: {a: !!int %s}",
        "api_key: [&%s a, &%s b]",
        "api_key:%s",
        "api_key=%s\nport: 1",
        "{api_key:%s}",
        "- api_key: %s",
        "port:\n  api_key: %s",
        "port: 1\n  api-key:%s",
        "port: '1\napi_key: %s\nhost: a'",
        "served-model-name:\n- a\n- api_key: %s",
    ],
)
def test_no_error_shows_the_api_key(read, content):
    with pytest.raises(StartupError, match=r"line \d") as error:
        read(content.replace("%s", SECRET))
    assert SECRET not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize("value", ["{%s}", "[[%s]]", "%s é", "''"])
def test_an_api_key_that_cannot_serve_is_not_shown(read, value):
    with pytest.raises(StartupError, match="api-key") as error:
        read(f"api_key: {value}".replace("%s", SECRET))
    assert SECRET not in "".join(traceback.format_exception(error.value))


def test_an_api_key_that_looks_like_a_number_is_kept_as_typed(read):
    assert read("api_key: 0123") == read_flags({"model": "m", "api_key": "0123"})[0] != Config("m")
