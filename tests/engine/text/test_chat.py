"""Loading the tokenizer and its chat template, and rendering with it."""

import pytest

from engine.config import Config
from engine.errors import RequestError, StartupError
from engine.text.chat import ChatTemplate
from engine.text.tokenizer import load_tokenizer
from test_support.models import write_tiny_model

MESSAGES = [{"role": "user", "content": "Hi {{ 1 + 1 }}"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp("chat")))


def render(model, chat_template=None, **variables):
    template = ChatTemplate(load_tokenizer(Config(model, chat_template=chat_template)))
    return template.render(template.plain, MESSAGES, None, True, False, variables)


def test_the_models_template_renders_as_in_transformers(model):
    expected = load_tokenizer(Config(model)).apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert render(model) == expected


def test_a_literal_template_sees_special_tokens_and_the_requests_variables(model):
    template = "{# " + "long " * 2000 + "#}{{ messages[0].content }}{{ mood }}{{ eos_token }}"
    assert render(model, template, mood="!") == "Hi {{ 1 + 1 }}!<|im_end|>"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("é\n{{ messages[0].role }}\n", "é\nuser"),
        ("\n \n{% if true %}\n{{ 'a\nb' }}{% endif %}\n\n \n", "a\nb"),
        ("{{ messages[0].role }}:\n\n\n", "user:\n\n"),
    ],
)
def test_a_template_file_may_have_a_byte_order_mark_crlf_and_blank_lines(model, tmp_path, template, prompt, encoding):
    path = tmp_path / "chat.jinja"
    path.write_text(template, encoding, newline="\r\n")
    assert render(model, str(path)) == prompt


@pytest.mark.parametrize(("line", "cause"), [(b"{% if %}", "not valid Jinja"), (b"{{ '\xe9' }}", "not UTF-8")])
def test_a_bad_line_of_a_template_file_is_named(model, tmp_path, line, cause):
    (tmp_path / "chat").write_bytes(b"\xef\xbb\xbf\r\n\r\n" + line)
    with pytest.raises(StartupError, match=f"chat, line 3: {cause}"):
        render(model, str(tmp_path / "chat"))


@pytest.mark.parametrize(
    ("template", "cause"), [("missing/chat.jinja", "No such file"), (".", "directory"), ("\n{% if %}", "line 2")]
)
def test_a_bad_template_stops_the_start(model, template, cause):
    with pytest.raises(StartupError, match=cause):
        load_tokenizer(Config(model, chat_template=template))


@pytest.mark.parametrize("content", ["", "404: Not Found", '{\n  "chat_template": "{{ messages[0].content }}"\n}'])
def test_a_template_file_that_holds_no_template_stops_the_start(model, tmp_path, content):
    (tmp_path / "chat").write_text(content)
    with pytest.raises(StartupError, match="must hold a Jinja template"):
        load_tokenizer(Config(model, chat_template=str(tmp_path / "chat")))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{% include 'pyproject.toml' %}", "no loader"),
        ("{{ range(10 ** 9) | length }}", "Range too big"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_fails_the_request(model, template, cause):
    with pytest.raises(RequestError, match=cause):
        render(model, template)


@pytest.mark.parametrize("name", ["messages", "tools", "add_generation_prompt", "conversations", "eos_token"])
def test_variables_cannot_override_the_servers_own(model, name):
    with pytest.raises(RequestError, match=f"cannot set {name}"):
        render(model, **{name: "x"})


def test_a_model_without_a_template_says_how_to_give_one(tmp_path):
    with pytest.raises(RequestError, match="--chat-template"):
        render(str(write_tiny_model(tmp_path, chat_template=None)))


def test_the_tokenizer_may_come_from_elsewhere(model, tmp_path):
    (write_tiny_model(tmp_path) / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match="tokenizer") as caught:
        load_tokenizer(Config(str(tmp_path)))
    assert "\n" not in str(caught.value)
    assert load_tokenizer(Config(str(tmp_path), tokenizer=model)).eos_token == "<|im_end|>"
