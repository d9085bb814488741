"""The API key and the bound on the queue."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from deployments.router.backend import Poisonous
from deployments.settings.api_keys import read_api_keys
from test_support.api import HELLO, ScriptedBackend, refusal_of, saying, serve, wait_until


@pytest.fixture(scope="module")
def guarded(api_plan):
    config = dataclasses.replace(api_plan.config, api_key=read_api_keys(["first", "second\n"], "--api-key"))
    with serve(dataclasses.replace(api_plan, config=config), ScriptedBackend()) as served:
        yield served


def test_every_route_but_the_probes_and_metrics_wants_the_key(guarded):
    routes = [(method, path) for path, methods in guarded.app.openapi()["paths"].items() for method in methods]
    routes += [("get", path) for path in ("/docs", "/openapi.json", "/absent", "/health/", "/health/%2e%2e/version")]
    answers = {path: guarded.http.request(method, path).status_code for method, path in routes}
    assert {path: status for path, status in answers.items() if status != 401} == dict.fromkeys(
        ["/health", "/ping", "/metrics"], 200
    )


@pytest.mark.parametrize("header", [b"", b"Bearer", b"first", b"Basic first", b"Bearer first1", b"\xe9"])
def test_a_wrong_key_is_a_401_that_is_counted(guarded, header):
    guarded.backend.refusals.clear()
    response = guarded.http.post("/v1/completions", json={"prompt": "Hi"}, headers={"authorization": header})
    assert refusal_of(response, 401)["code"] == "invalid_api_key"
    assert guarded.backend.refusals == ["unauthorized"]


def test_the_openai_client_gets_in_with_either_key(guarded):
    with pytest.raises(openai.AuthenticationError):
        guarded.client.models.list()
    for key in "first", "second":
        reply = guarded.client.with_options(api_key=key).chat.completions.create(model="tiny", messages=HELLO)
        assert reply.choices[0].message.content == "Hello"


@pytest.mark.parametrize("stream", [False, True])
def test_choices_beyond_the_queue_get_a_429_together_and_capacity_comes_back(api, monkeypatch, stream):
    monkeypatch.setattr(api.backend, "capacity", 4)
    api.backend.refusals.clear()
    opened = []

    def held_back(request):
        while request.cache_salt and not opened:
            yield 0.01
        yield from saying("Hello")

    api.backend.script = held_back
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(api.chat, n=3, stream=stream, cache_salt="held back")
        try:
            wait_until(lambda: api.backend.running)
            refused, fitting = api.complete(["a", "b"], stream=stream), api.chat(stream=stream)
        finally:
            opened.append(True)
    assert refusal_of(refused, 429)["code"] == "queue_full"
    assert int(refused.headers["retry-after"]) > 0
    assert (first.result().status_code, fitting.status_code, len(api.backend.requests)) == (200, 200, 4)
    assert api.backend.refusals == ["queue_full"]
    wait_until(lambda: api.backend.admission.held == 0)
    assert api.chat(n=9).status_code == 200  # larger than the queue, but the only one


def test_a_full_queue_refuses_before_the_body_is_parsed(api, monkeypatch):
    monkeypatch.setattr(api.backend, "capacity", 0)
    assert api.http.post("/v1/completions", content=b"not JSON").status_code == 429
    assert api.http.get("/health").status_code == 200


def test_the_openai_client_does_not_send_a_poisonous_request_again(api):
    api.backend.play(Poisonous("It kills replicas."))
    with pytest.raises(openai.InternalServerError, match="kills replicas"):
        api.client.with_options(max_retries=2).chat.completions.create(model="tiny", messages=HELLO)
    assert len(api.backend.requests) == 1
