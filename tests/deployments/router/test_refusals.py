"""A bad request is refused by name, before the engine or a stream's headers see it."""

import json

import openai
import pytest

from deployments.router.dialects.schemas.generation import MAX_MESSAGES
from deployments.router.http.body import MAX_BYTES
from deployments.router.http.parsing import MAX_DEPTH, MAX_VALUES
from test_support.api import HELLO, refusal_of

TOOL = {"type": "function", "function": {"name": "look"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

EITHER_ROUTE = [
    {"temperature": -1},
    {"temperature": "hot"},
    {"temperature": float("nan")},
    {"top_p": float("inf")},
    {"top_p": 1.5},
    {"top_k": -2},
    {"top_k": 2**40},
    {"min_p": 2},
    {"repetition_penalty": 0},
    {"presence_penalty": 3},
    {"frequency_penalty": -3},
    {"n": 0},
    {"n": 65},
    {"seed": 1.5},
    {"max_tokens": -1},
    {"max_tokens": 10**30},
    {"max_completion_tokens": 2048},
    {"min_tokens": 5, "max_tokens": 4},
    {"stop": ["a"] * 65},
    {"stop": "a" * 5000},
    {"stop": 5},
    {"stop": "\ud800"},
    {"stop_token_ids": [-1]},
    {"stop_token_ids": [10**6]},
    {"logit_bias": {"1000000": 1}},
    {"logit_bias": dict.fromkeys(range(1025), 1)},
    {"num_speculative_tokens": -1},
    {"priority": 2**64},
    {"stream_options": {"include_usage": True}, "stream": False},
    {"prediction": {"content": "word " * 20_000}},
    {"best_of": 2},
    {"use_beam_search": True},
    {"prompt_logprobs": 0, "stream": True},
    {"prompt_logprobs": 21},
    {"logprob_token_ids": [5]},
    {"bad_words": ["a"] * 257},
    {"truncate_prompt_tokens": 0},
    {"request_id": "a\r\nb"},
    {"request_id": "a\n"},
    {"response_format": {"type": "structural_tag"}},
    {"guided_regex": "("},
    {"guided_choice": []},
    {"guided_json": "{not json"},
    {"guided_json": {"enum": []}},
    {"guided_grammar": "root ::= missing"},
    {"guided_regex": "a", "response_format": {"type": "json_object"}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "other.json"}, "strict": True}}},
]
CHAT = [
    {"messages": []},
    {"messages": None},
    {"tools": [TOOL] * 513},
    {"messages": "Hello"},
    {"max_tokens": 0},
    {"top_logprobs": 21, "logprobs": True},
    {"top_logprobs": 1},
    {"audio": {"voice": "alloy"}},
    {"modalities": ["text", "audio"]},
    {"functions": [{"name": "look"}]},
    {"chat_template": "{{ 1 }}"},
    {"chat_template_kwargs": {"messages": []}},
    {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
    {"continue_final_message": True, "add_generation_prompt": True},
    {"tool_choice": "required"},
    {"tool_choice": "sometimes", "tools": [TOOL]},
    {"tool_choice": {"type": "function", "function": {"name": "other"}}, "tools": [TOOL]},
    {"tools": [TOOL, TOOL], "tool_choice": "required"},
]
COMPLETIONS = [
    {"prompt": ""},
    {"prompt": []},
    {"prompt": None},
    {"prompt": [[5], []]},
    {"prompt": [10**30]},
    {"prompt": [-1], "echo": True},
    {"prompt": [5] * 2048},
    {"prompt": ["a"] * 17, "n": 64},
    {"logprobs": 21},
    {"suffix": "end"},
]
NESTED = [
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type", "image_url"),
    ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text", "required"),
    ({"messages": [*HELLO, {"role": "robot", "content": ""}]}, "messages[1].role", "assistant"),
    ({"messages": [{"role": "user", "content": None}]}, "messages[0].content", "needs"),
    ({"messages": [{"role": "user", "content": "a\udc00"}]}, "messages[0].content", "surrogate"),
    ({"messages": ["Hello"]}, "messages[0]", "object"),
    ({"stop": ["a", 5]}, "stop[1]", "string"),
    ({"logit_bias": {"5": 101}}, "logit_bias.5", "100"),
    ({"logit_bias": {"cat": 1}}, "logit_bias.cat", "integer"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "given"),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"type": "object", "properties": {}}}},
        "response_format.json_schema.schema",
        "required",
    ),
    ({"structured_outputs": {"json_schema": {}, "regex": None}}, "structured_outputs.json_schema", "one of json"),
    ({"response_format": {"type": "yaml"}}, "response_format.type", "json_object"),
    (
        {"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}},
        "structured_outputs.json",
        "uniqueItems",
    ),
    ({"structured_outputs": {"whitespace_pattern": " *"}}, "structured_outputs.whitespace_pattern", "support"),
    ({"tools": [{"type": "web_search"}]}, "tools[0].type", "function"),
    ({"tools": [TOOL], "tool_choice": {"function": {}}}, "tool_choice.function.name", "required"),
    ({"prediction": {"type": "content"}}, "prediction.content", "required"),
]


def refused(api, path, fields):
    body = {"messages": HELLO, "prompt": "Hello", "stream": True} | fields
    error = refusal_of(api.http.post(path, content=json.dumps(body)))
    assert error["type"] == "invalid_request_error"
    assert not api.backend.requests
    return error


@pytest.mark.parametrize("fields", EITHER_ROUTE + CHAT, ids=lambda fields: ascii(fields)[:40])
def test_chat_names_the_field_at_fault(api, fields):
    assert refused(api, "/v1/chat/completions", fields)["param"] == next(iter(fields))


@pytest.mark.parametrize("fields", EITHER_ROUTE + COMPLETIONS, ids=lambda fields: ascii(fields)[:40])
def test_completions_names_the_field_at_fault(api, fields):
    assert refused(api, "/v1/completions", fields)["param"] == next(iter(fields))


@pytest.mark.parametrize(("fields", "param", "cause"), NESTED, ids=[param for _, param, _ in NESTED])
def test_a_nested_field_is_named_by_its_path(api, fields, param, cause):
    error = refused(api, "/v1/chat/completions", fields)
    assert error["param"] == param
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "prompt"),
        ("/detokenize", {"tokens": [10**6]}, "tokens"),
        ("/detokenize", {"tokens": ["5"]}, "tokens[0]"),
    ],
)
def test_the_token_routes_name_the_field_at_fault(api, path, body, param):
    assert refusal_of(api.http.post(path, json=body))["param"] == param


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"\\ud800": 1}', b'{"n": %s}' % (b"9" * 5000)]
)
def test_a_body_that_is_no_json_object_is_refused(api, body):
    assert "body" in refusal_of(api.http.post("/v1/completions", content=body))["message"]


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ('{\r\n\r\n"prompt": "café"}'.encode("cp1252"), "not UTF-8: line 3 has the bytes 0xe9"),
        (b'\xef\xbb\xbf{\n"prompt": "\xe9"}', "line 2 has the bytes 0xe9"),
        ('{\n"prompt": "\ud800"}'.encode("utf-16", "surrogatepass"), "not UTF-16-LE: line 2"),
        ('{\r\n"prompt": “a”}'.encode("utf-16"), r"line 2 column 11 (char 13), at '\u201ca\u201d}'"),
        (b'{\n"prompt": "a",\n', "line 3 column 1 (char 17), at its end"),
        (b'{"prompt": "a", "top_p": 1e999}', "top_p is not a finite number"),
        (("[" * 200).encode("utf-16"), "nested deeper"),
    ],
    ids=["cp1252", "marked", "surrogate", "curly quotes", "cut short", "overflow", "deep"],
)
def test_a_body_that_cannot_be_read_is_told_the_cause_and_the_place(api, body, told):
    assert told in refusal_of(api.http.post("/v1/completions", content=body))["message"]


def test_an_unknown_model_is_not_found(api):
    with pytest.raises(openai.NotFoundError, match="tiny") as caught:
        api.client.chat.completions.create(model="other", messages=HELLO)
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")


def test_a_request_past_the_context_is_told_all_the_numbers(api):
    assert api.complete([5] * 2000, max_tokens=48).status_code == 200
    message = refusal_of(api.complete([5] * 2000, max_tokens=49))["message"]
    assert all(number in message for number in ("2048", "2000", "49"))


def test_a_far_too_long_text_is_refused_from_its_beginning(api):
    error = refusal_of(api.chat([{"role": "user", "content": "word " * 2_000_000}]))
    assert error["param"] == "messages"
    assert "2048 tokens, but the first" in error["message"]


@pytest.mark.parametrize("declared", [True, False])
def test_a_body_past_the_limit_is_too_large(api, declared):
    body = b" " * (MAX_BYTES + 1)
    response = api.http.post("/v1/completions", content=body if declared else iter([body]))
    assert "32 MiB" in refusal_of(response, 413)["message"]


def test_nesting_is_limited_but_brackets_in_text_are_not(api):
    def nested(depth):
        extra = "[" * (depth - 1) + "]" * (depth - 1)
        text = json.dumps('\\"' + "[" * 200 + "\\")
        return api.http.post("/v1/completions", content=f'{{"prompt": {text}, "extra": {extra}}}')

    assert nested(MAX_DEPTH).status_code == 200
    for depth in (MAX_DEPTH + 1, 100_000):
        assert str(MAX_DEPTH) in refusal_of(nested(depth))["message"]


def test_messages_are_counted_before_they_are_rendered(api):
    assert f"at most {MAX_MESSAGES} items" in refusal_of(api.chat(HELLO * (MAX_MESSAGES + 1)))["message"]


def test_a_body_of_too_many_values_is_refused(api):
    assert str(MAX_VALUES) in refusal_of(api.complete(extra=[0] * MAX_VALUES))["message"]
