"""The routes, and their replies' shapes."""

from dataclasses import replace

import jsonschema
import pytest
from openai.types import Completion
from prometheus_client.parser import text_string_to_metric_families

from engine.protocol import Logprobs
from test_support.api import HELLO, ScriptedBackend, chunks_of, refusal_of, saying, serve, tokens_of


def test_the_openai_client_gets_a_chat_answer(api):
    api.backend.play(*saying("Hello world"))
    reply = api.client.chat.completions.create(model="alias", messages=HELLO)
    (choice,) = reply.choices
    assert (reply.object, reply.model) == ("chat.completion", "tiny")
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "Hello world", "stop")
    assert api.last_prompt() == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"


def test_a_stream_has_one_chunk_for_each_output_with_tokens(api):
    api.backend.play({"computed": 1}, *saying("Hello world and the cat", per_step=2))
    chunks = list(api.client.chat.completions.create(model="tiny", messages=HELLO, stream=True))
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", "Hello world", " and the", " cat"]
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant", None, None, None]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None, None, None, "stop"]
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(chunks[0].id, "chat.completion.chunk")}


def test_the_streaming_helper_sorts_choices_whichever_speaks_first(api):
    def backwards(request):
        index = int(request.id[-1])
        speaker = f"{request.id[:-1]}{2 - index}"
        steps = saying("ab c"[2 - index :])
        return [step | {"request_id": speaker, "logprobs": (Logprobs(-1.0, ()),)} for step in steps]

    api.backend.script = backwards
    with api.client.chat.completions.stream(model="tiny", messages=HELLO, n=3, logprobs=True) as stream:
        choices = stream.get_final_completion().choices
    assert [choice.message.content for choice in choices] == ["ab c", "b c", " c"]
    assert ["".join(each.token for each in choice.logprobs.content) for choice in choices] == ["ab c", "b c", " c"]


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [
        ("ab", ["ab"]),
        (["1", "cd"], ["1", "cd"]),
        (tokens_of("ab"), ["ab"]),
        ([tokens_of("a"), tokens_of("é")], ["a", "é"]),
    ],
)
def test_choices_are_numbered_by_prompt_and_then_by_n(api, prompt, texts):
    api.backend.script = lambda request: [
        0.01 / len(api.backend.requests),
        {**saying("x")[0], "tokens": request.prompt},
    ]
    reply = Completion.model_validate(api.complete(prompt, n=2).json())
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(t for t in texts for _ in "12"))
    assert reply.usage.prompt_tokens == sum(len(tokens_of(text)) for text in texts)


@pytest.mark.parametrize("stream", [False, True])
def test_token_ids_are_returned_on_request(api, stream):
    api.backend.play(*saying("a😁b"))

    def parts(response):
        return chunks_of(response) if stream else [response.json()]

    chat = parts(api.chat(return_token_ids=True, stream=stream))
    assert tuple(chat[0]["prompt_token_ids"]) == api.backend.requests[-1].prompt
    completion = parts(api.complete(return_token_ids=True, stream=stream))
    assert tuple(completion[0]["choices"][0]["prompt_token_ids"]) == tokens_of("Hello")
    for reply in (chat, completion):
        assert tuple(token for part in reply for token in part["choices"][0]["token_ids"]) == tokens_of("a😁b")


def test_models_lists_every_served_name(api, api_plan):
    listed = [(model.id, model.max_model_len) for model in api.client.models.list()]
    assert listed == [("tiny", api_plan.max_model_len), ("alias", api_plan.max_model_len)]


def test_detokenize_undoes_tokenize_even_past_the_context(api, api_plan):
    text = "<|im_start|>日本 é\r\n" * api_plan.max_model_len
    reply = api.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert (tuple(reply["tokens"]), reply["count"]) == (tokens_of(text), len(tokens_of(text)))
    assert reply["token_strs"][:3] == ["<|im_start|>", "日", "本"]
    assert api.http.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {"prompt": text}


def test_tokenize_gives_the_prompt_that_chat_would_use(api):
    api.chat()
    assert (
        tuple(api.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"]) == api.backend.requests[0].prompt
    )


def test_health_follows_the_backend(api):
    assert api.http.get("/health").status_code == 200
    api.backend.is_healthy = False
    assert refusal_of(api.http.get("/health"), 503)["type"] == "server_error"


def test_metrics_are_the_backends(api):
    api.chat(n=3)
    response = api.http.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain")
    assert next(text_string_to_metric_families(response.text)).samples[0].value == 3


def test_an_unknown_route_or_method_is_an_error_in_openais_shape(api):
    refusal_of(api.http.post("/v1/embeddings", json={}), 404)
    response = api.http.get("/v1/completions")
    refusal_of(response, 405)
    assert response.headers["allow"] == "POST"


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/chat/completions", {"messages": HELLO, "stop": "x", "return_token_ids": True}, "200"),
        ("/v1/completions", {"prompt": [[5], [6]], "n": 2, "echo": True, "return_token_ids": True}, "200"),
        ("/v1/completions", {"prompt": "a", "model": "other"}, "4XX"),
        ("/tokenize", {"messages": HELLO}, "200"),
        ("/detokenize", {"tokens": [5]}, "200"),
        ("/v1/models", None, "200"),
        ("/version", None, "200"),
    ],
)
def test_the_openapi_document_is_true(api, path, body, status):
    document = api.http.get("/openapi.json").json()
    method = "get" if body is None else "post"
    operation = document["paths"][path][method]

    def check(value, described):
        schema = described["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": document["components"]})

    assert "422" not in operation["responses"]
    check(api.http.request(method, path, json=body).json(), operation["responses"][status])
    if body is not None:
        check(body, operation["requestBody"])
    with pytest.raises(jsonschema.ValidationError):
        check({"unknown": 1}, operation["responses"][status])


def test_docs_shows_the_document(api):
    assert "/openapi.json" in api.http.get("/docs").text


def test_a_context_that_the_replicas_have_shortened_is_listed_and_enforced(api, monkeypatch):
    monkeypatch.setattr(api.backend, "max_model_len", 40)
    assert {model.max_model_len for model in api.client.models.list()} == {40}
    assert "maximum context length is 40 tokens" in refusal_of(api.complete([5] * 40))["message"]
    api.backend.play(*saying("Hello"))
    api.chat()
    request = api.backend.requests[-1]
    assert len(request.prompt) + request.stopping.max_tokens == 40


def test_a_model_is_found_by_its_name_even_with_a_slash_in_it(api_plan):
    config = replace(api_plan.config, served_model_name=("org/tiny",))
    with serve(replace(api_plan, config=config), ScriptedBackend()) as api:
        assert api.client.models.retrieve("org/tiny") == api.client.models.list().data[0]
        assert api.http.get("/v1/models/").json() == api.http.get("/v1/models").json()
        assert refusal_of(api.http.get("/v1/models/other"), 404)["code"] == "model_not_found"


def test_ping_follows_health_and_load_counts_what_is_held(api, monkeypatch):
    monkeypatch.setattr(api.backend, "capacity", 3)
    with api.backend.admission.holding(3):
        assert api.http.get("/load").json() == {"server_load": 3}
        assert api.http.get("/ping").status_code == api.http.post("/ping").status_code == 200
    api.backend.is_healthy = False
    assert api.http.get("/ping").status_code == 503
