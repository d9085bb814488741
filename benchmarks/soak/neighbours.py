"""Clients that could harm others. Each makes one seeded visit, and raises if the server treats it wrongly."""

import contextlib
import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from benchmarks.soak.clients import ROUTE, WrongAnswer, words

_HEAD = b"POST %s HTTP/1.1\r\nHost: here\r\nContent-Length: %d\r\n\r\n"


def _expect(response: httpx.Response, *statuses: int) -> None:
    if response.status_code not in statuses:
        raise WrongAnswer(f"{response.status_code}: {response.text[:300]}")


def _connect(http: httpx.Client, stack: contextlib.ExitStack) -> socket.socket:
    return stack.enter_context(socket.create_connection((http.base_url.host, http.base_url.port), 300))


def _short(http: httpx.Client) -> None:
    _expect(http.post(ROUTE, json={"prompt": "Two words", "max_tokens": 1}), 200)


def long_body(rng: random.Random) -> dict[str, Any]:
    return {"prompt": [rng.randrange(3, 300) for _ in range(4000)], "max_tokens": 1}


def ambiguous_grammar(http: httpx.Client, rng: random.Random) -> None:
    """Each letter has more parses than the last. It may be answered, or fail for its cost."""
    tokens = http.post("/tokenize", json={"prompt": "responsibilities the ing"}).json()
    texts = {token: http.post("/detokenize", json={"tokens": [token]}).json()["prompt"] for token in tokens["tokens"]}
    longest = max((token for token, text in texts.items() if text.isalpha()), key=lambda token: len(texts[token]))
    body = {"guided_grammar": "root ::= root root | [a-z]", "logit_bias": {longest: 100}, "max_tokens": 400}
    response = http.post(ROUTE, json={"prompt": words(rng, 8), **body})
    if "grammar" not in response.text:
        _expect(response, 200)


def queue_with_one_schema(http: httpx.Client, rng: random.Random) -> None:
    members = {f"field_{index}": {"type": "string", "maxLength": 20 + index} for index in range(140)}
    schema = {"type": "object", "properties": members, "required": list(members)}
    body = json.dumps({"prompt": words(rng, 4), "guided_json": schema, "max_tokens": 4}).encode()
    with contextlib.ExitStack() as stack:
        connections = [_connect(http, stack) for _ in range(200)]
        for connection in connections:
            connection.sendall(_HEAD % (ROUTE.encode(), len(body)) + body)
        for connection in connections:
            if not (status := connection.recv(12)).endswith(b" 200"):
                raise WrongAnswer(f"a queued request got {status!r}")


def stalled_uploads(http: httpx.Client, rng: random.Random) -> None:
    """Each stops after one byte, and others must get in meanwhile."""
    with contextlib.ExitStack() as stack:
        for _ in range(400):
            _connect(http, stack).sendall(_HEAD % (ROUTE.encode(), 100) + b"{")
        time.sleep(2)
        _short(http)


def control_characters(http: httpx.Client, rng: random.Random) -> None:
    _expect(http.post(ROUTE, content=b'{"prompt": "%s"}' % (b"\\u0004" * 5_000_000)), 400, 429)


def long_prompt(http: httpx.Client, rng: random.Random) -> None:
    _expect(http.post(ROUTE, json=long_body(rng)), 200)


def short_prompts_behind_a_long_one(http: httpx.Client, rng: random.Random) -> None:
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(long_prompt, http, rng)
        while not reading.done():
            time.sleep(0.5)
            _short(http)
        reading.result()


def long_prediction(http: httpx.Client, rng: random.Random) -> None:
    prediction = {"type": "content", "content": words(rng, 1000)}
    _expect(http.post(ROUTE, json={"prompt": words(rng, 8), "prediction": prediction, "max_tokens": 32}), 200)


NEIGHBOURS = (
    ambiguous_grammar,
    queue_with_one_schema,
    stalled_uploads,
    control_characters,
    long_prompt,
    short_prompts_behind_a_long_one,
    long_prediction,
)
