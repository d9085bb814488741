"""Clients that leave, backends that fail, and requests that are slow to refuse."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest

from deployments.router import routes
from deployments.router.backend import Unavailable
from engine.protocol import Finish
from engine.text.chat import ChatTemplate
from test_support.api import HELLO, PATIENCE, ScriptedBackend, chunks_of, refusal_of, saying, serve, wait_until

FOREVER = 10 * PATIENCE
TOKEN = {"tokens": (40,)}
FAILURES = [
    (Unavailable("The replica is gone."), 503, "replica is gone"),
    ({"finish": Finish("error", error="The logits are NaN.")}, 500, "logits are NaN"),
    (ZeroDivisionError("a secret"), 500, "its log"),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompts", [1, 3])
@pytest.mark.parametrize("steps", [[FOREVER], [TOKEN, FOREVER]], ids=["waiting", "running"])
def test_a_client_that_disconnects_aborts_its_choices(api, stream, prompts, steps):
    api.backend.play(*steps)
    body = json.dumps({"prompt": ["a"] * prompts, "stream": stream})
    with socket.create_connection((api.http.base_url.host, api.http.base_url.port)) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: len(api.backend.running) == prompts)
    wait_until(lambda: not api.backend.running)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompts", [1, 3])
def test_a_cancelled_handler_has_aborted_its_choices_when_it_ends(api, stream, prompts):
    api.backend.play(TOKEN, FOREVER)

    async def cancel_midway():
        incoming = asyncio.Queue()
        incoming.put_nowait(
            {"type": "http.request", "body": json.dumps({"prompt": ["a"] * prompts, "stream": stream}).encode()}
        )
        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": [], "query_string": b""}
        handler = asyncio.create_task(api.app(scope, incoming.get, lambda message: asyncio.sleep(FOREVER)))
        await asyncio.to_thread(wait_until, lambda: len(api.backend.running) == prompts)
        handler.cancel()
        with pytest.raises(asyncio.CancelledError):
            await handler
        assert not api.backend.running

    asyncio.run(cancel_midway())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("failure", "status", "cause"), FAILURES)
def test_a_failure_before_the_first_token_has_its_own_status(api, stream, failure, status, cause):
    api.backend.play({"computed": 1}, failure)
    assert cause in refusal_of(api.chat(stream=stream), status)["message"]
    assert not api.backend.running


@pytest.mark.parametrize(("failure", "status", "cause"), FAILURES)
def test_a_failure_in_mid_stream_is_an_error_event(api, failure, status, cause):
    api.backend.play(TOKEN, failure)
    stream = api.client.chat.completions.create(model="tiny", messages=HELLO, stream=True)
    assert any(chunk.choices[0].delta.content for chunk in stream)
    with pytest.raises(openai.APIError, match=cause):
        next(stream)


def test_the_failure_of_one_prompt_aborts_the_others(api):
    api.backend.script = lambda request: [0.05, Unavailable("Gone.")] if request.prompt == (5,) else [FOREVER]
    refusal_of(api.complete([[6], [5], [7]]), 503)
    assert not api.backend.running


def test_a_request_that_is_slow_to_render_holds_up_no_other(api, monkeypatch):
    entered, released = threading.Event(), threading.Event()

    def render_slowly(*arguments, **options):
        entered.set()
        return "a" if released.wait(PATIENCE) else ""

    monkeypatch.setattr(ChatTemplate, "render", render_slowly)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(api.chat)
        assert entered.wait(PATIENCE)
        assert api.complete().status_code == 200
        released.set()
        assert slow.result().status_code == 200


def test_streams_flow_while_a_schema_takes_all_its_time_to_be_refused(api_plan, monkeypatch):
    monkeypatch.setattr(routes, "GrammarCompiler", partial(routes.GrammarCompiler, seconds=2))
    schema = {"type": "object", "properties": {f"p{index}": {"type": "integer"} for index in range(25_000)}}
    with serve(api_plan, ScriptedBackend()) as api, ThreadPoolExecutor(1) as pool:
        api.backend.play(0.05, *saying("Hello world"))
        assert api.chat(guided_regex="warm").status_code == 200
        slow = pool.submit(api.chat, guided_json=schema, stream=True)
        served = 0
        while not slow.done():
            served += len(chunks_of(api.chat(stream=True))) == 3
    error = refusal_of(slow.result())
    assert error["param"] == "guided_json"
    assert "2 s to compile" in error["message"]
    assert served >= 5
