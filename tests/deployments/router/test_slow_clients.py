"""A client that sends or reads slowly holds nothing that others need."""

import asyncio
import contextlib
import itertools
import socket

import pytest

from deployments.router.http import body, gate, refusals
from test_support.api import PATIENCE, ScriptedBackend, serve, tokens_of, wait_until


@pytest.fixture
def upload(api):
    """Sends the head of a POST and the start of its body."""
    with contextlib.ExitStack() as stack:

        def begin(start, length=100):
            address = api.http.base_url.host, api.http.base_url.port
            connection = stack.enter_context(socket.create_connection(address, PATIENCE))
            connection.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % length + start
            )
            return connection

        yield begin


def arriving(api):
    return sum(each.held > 0 for each in list(api.app.state.bodies._arriving))


def reply(connection):
    return connection.makefile().read()


def test_stalled_uploads_take_no_place_and_do_not_hold_up_draining(api, upload, monkeypatch):
    monkeypatch.setattr(api.backend, "capacity", 2)
    stalled = [upload(b"{", 15) for _ in range(5)]
    wait_until(lambda: arriving(api) == 5)
    assert api.complete().status_code == 200
    wait_until(lambda: api.backend.admission.held == 0)
    monkeypatch.setattr(api.backend.admission, "closed", False)
    assert asyncio.run(api.backend.admission.close()) is False
    stalled[0].sendall(b'"prompt": "a"}')
    assert stalled[0].recv(12) == b"HTTP/1.1 503"


def test_a_body_that_arrives_after_the_queue_has_filled_gets_a_429(api, upload, monkeypatch):
    late = upload(b"{", 15)
    wait_until(lambda: arriving(api) == 1)
    monkeypatch.setattr(api.backend, "capacity", 0)
    late.sendall(b'"prompt": "a"}')
    assert late.recv(12) == b"HTTP/1.1 429"


@pytest.mark.parametrize("deadline", ["SILENT_SECONDS", "UPLOAD_SECONDS"])
def test_a_body_has_a_deadline(api, upload, monkeypatch, deadline):
    monkeypatch.setattr(body, deadline, 0.1)
    text = reply(upload(b"{"))
    assert text.startswith("HTTP/1.1 408")
    assert "too slowly: 1 bytes" in text
    assert api.app.state.bodies._held == 0


def test_a_stalled_large_upload_gives_its_memory_to_a_prompt_one(api, upload, monkeypatch):
    monkeypatch.setattr(body, "MAX_HELD_BYTES", 3 << 20)
    monkeypatch.setattr(body, "PROMPT_SECONDS", 0)
    stalled = upload(b" " * (2 << 20), 4 << 20)
    wait_until(lambda: api.app.state.bodies._held == 2 << 20)
    assert api.complete(user="a" * (2 << 20)).status_code == 200
    assert "others needed its memory" in reply(stalled)
    assert api.app.state.bodies._held == 0


def test_a_client_that_reads_nothing_keeps_its_place_only_until_it_is_needed(api, upload, monkeypatch):
    looks = []
    pressed = type(api.backend.admission).pressed.fget
    monkeypatch.setattr(gate, "STALLED_SECONDS", 0.05)
    monkeypatch.setattr(type(api.backend.admission), "pressed", property(lambda self: looks.append(1) or pressed(self)))
    api.backend.script = lambda request: itertools.cycle([{"tokens": tokens_of("Hello " * 5000)}, 0])
    request = b'{"prompt": "a", "stream": true}'
    upload(request, len(request))
    wait_until(lambda: len(looks) > 3)
    assert api.backend.admission.held == 1
    monkeypatch.setattr(api.backend, "capacity", 1)
    wait_until(lambda: api.backend.admission.held == 0)
    assert not api.backend.running


def test_refusals_are_logged_without_users_text_and_at_a_bounded_rate(api_plan, caplog, monkeypatch):
    monkeypatch.setattr(refusals, "MOST_LINES", 3)
    monkeypatch.setattr(refusals, "PERIOD_SECONDS", 2)
    with serve(api_plan, ScriptedBackend()) as api:
        api.http.headers["x-request-id"] = "a"
        api.complete(top_p="a secret")
        api.http.get("/a%0Aforged line")
        for _ in range(4):
            api.complete(model="another secret")
        wait_until(lambda: "Refused more" in caplog.text)
    assert [record.getMessage() for record in caplog.records if record.name == "forerun.api"] == [
        "Refused 'POST /v1/completions': 400 Bad Request, param 'top_p', id a.",
        r"Refused 'GET /a\nforged line': 404 Not Found, id a.",
        "Refused 'POST /v1/completions': 404 Not Found, code 'model_not_found', param 'model', id a.",
        "Refused more requests in 2 s: 3 with 404.",
    ]
