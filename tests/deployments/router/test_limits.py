"""Requests that are large in one way or another cost no more than they must, and hold up no other."""

import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from deployments.router.dialects import choices, outputs
from deployments.router.http import body
from deployments.router.http.parsing import MAX_CONTAINERS
from engine.protocol import Finish
from engine.text.chat import ChatTemplate
from test_support.api import HELLO, PATIENCE, refusal_of, wait_until

LONGEST_STOPS = ["😀" * 4095 + chr(48 + index) for index in range(64)]
PADDING = "a" * (2 << 20)
END = {"tokens": (40,), "finish": Finish("length")}


def test_all_choices_of_a_request_share_its_stops_and_biases(api):
    api.backend.play(END)
    fields = {"stop": LONGEST_STOPS, "logit_bias": dict.fromkeys(range(400), 1), "n": 16}
    tracemalloc.start()
    try:
        assert api.complete(["a"] * 8, **fields).status_code == 200
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 32 << 20  # a copy of the stops for each choice would be 128 MiB
    assert len({(id(each.stopping.strings), id(each.sampling.logit_bias)) for each in api.backend.requests}) == 1


@pytest.mark.parametrize(("fields", "at_once"), [({}, 6), ({"stop": LONGEST_STOPS}, 2)], ids=["small", "large"])
def test_prompts_that_share_something_large_run_a_few_at_a_time(api, monkeypatch, fields, at_once):
    monkeypatch.setattr(outputs, "_COPIED_CHARACTERS", 2 * 64 * 4096)
    running = []
    api.backend.script = lambda request: running.append(len(api.backend.running)) or [0.01, END]
    assert len(api.complete(["a"] * 6, **fields).json()["choices"]) == 6
    assert max(running) == at_once


def test_the_tokens_of_all_prompts_and_choices_are_counted(api, monkeypatch):
    monkeypatch.setattr(choices, "MAX_TOKENS_IN_ALL", 400)
    prompt = "~" * 100
    assert api.complete([prompt], n=5).status_code == api.complete([prompt] * 2, n=2).status_code == 200
    error = refusal_of(api.complete([prompt] * 3, n=2))
    assert (error["param"], "400" in error["message"]) == ("prompt", True)


def test_a_body_of_too_many_objects_is_refused(api):
    assert api.complete(extra=[{}] * (MAX_CONTAINERS - 2)).status_code == 200
    assert str(MAX_CONTAINERS) in refusal_of(api.complete(extra=[{}] * (MAX_CONTAINERS - 1)))["message"]


def test_too_many_tokens_are_not_detokenized(api):
    error = refusal_of(api.http.post("/detokenize", json={"tokens": [5] * (2**19 + 1)}))
    assert (error["param"], "524288" in error["message"]) == ("tokens", True)


@pytest.mark.parametrize(
    "fields",
    [{"guided_json": {"const": PADDING}}, {"guided_json": json.dumps({"const": PADDING})}, {"guided_regex": PADDING}],
    ids=["schema", "text", "regex"],
)
def test_a_grammar_past_its_size_is_refused(api, fields):
    assert "1 MiB" in refusal_of(api.complete(**fields))["message"]


def test_large_bodies_take_turns_and_past_their_common_limit_are_turned_away(api, monkeypatch):
    entered, released = [], threading.Event()

    def render_slowly(*arguments, **options):
        entered.append(None)
        return "a" if released.wait(PATIENCE) else ""

    monkeypatch.setattr(ChatTemplate, "render", render_slowly)
    monkeypatch.setattr(body, "MAX_HELD_BYTES", 4 * len(PADDING) + 1000)
    with ThreadPoolExecutor(4) as pool:
        try:
            large = [pool.submit(api.chat, HELLO, user=PADDING) for _ in range(4)]
            wait_until(lambda: len(entered) == 2 and api.app.state.bodies._held > 4 * len(PADDING))
            refused = api.complete(user=PADDING)
            assert api.complete().status_code == 200
            assert len(entered) == 2
        finally:
            released.set()
        assert [each.result().status_code for each in large] == [200] * 4
    assert "Large bodies" in refusal_of(refused, 429)["message"]
    assert refused.headers["retry-after"] == "1"
    assert api.complete(user=PADDING * 4).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_body_is_let_go_before_its_answer_is_made(api, stream):
    def script(request):
        while len(api.backend.requests) < 3:
            yield 0.01
        yield END

    api.backend.script = script
    with ThreadPoolExecutor(3) as pool:
        replies = pool.map(lambda _: api.complete(user=PADDING, stream=stream), range(3))
        assert [reply.status_code for reply in replies] == [200] * 3
