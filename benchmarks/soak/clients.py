"""The kinds of client in a soak. Each makes one seeded visit, and raises if the server treats it wrongly."""

import contextlib
import json
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import httpx
import jsonschema

from test_support.grammars import random_schema

Json = dict[str, Any]
ROUTE = "/v1/completions"
_WORDS = ("the", "cat", "world", "return", "日本", "é", "😀", "10", "def", "\n")
_BAD_BODIES = (
    b'{"prompt": "Hi"',
    b'{"prompt": "Hi", "top_p": 7}',
    b'{"prompt": [999999999]}',
    b'{"prompt": "Hi", "max_tokens": 100000000}',
    b'{"prompt": "Hi", "guided_regex": "(unclosed"}',
    b'{"prompt": "Hi", "guided_json": {"enum": []}}',
    b"[" * 1000,
)


class WrongAnswer(Exception):
    pass


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(_WORDS, k=count))


def _body(rng: random.Random) -> Json:
    """Prompts share one of a few beginnings, so that the prefix cache and the routing have work."""
    prompt = f"{words(random.Random(rng.randrange(8)), 60)} {words(rng, rng.randint(1, 60))}"
    options = {"top_p": 0.8, "top_k": 20, "repetition_penalty": 1.2, "presence_penalty": 0.5, "n": 2, "stop": " cat"}
    chosen = {name: value for name, value in options.items() if rng.random() < 0.25}
    always = {"seed": rng.getrandbits(32), "temperature": rng.choice([0, 0.8]), "max_tokens": rng.randint(1, 200)}
    return {"prompt": prompt, "return_token_ids": True, **always, **chosen}


def _chunks(http: httpx.Client, body: Json) -> Iterator[Json]:
    with http.stream("POST", ROUTE, json=body | {"stream": True}) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                yield json.loads(line.removeprefix("data: "))


def _answer(replies: Iterator[Json]) -> Json:
    """Of a stream's chunks, or of the one whole reply."""
    answer: Json = {}
    for reply in replies:
        if "error" in reply:
            raise WrongAnswer(reply["error"])
        for choice in reply["choices"]:
            own = answer.setdefault(str(choice["index"]), {"text": "", "tokens": []})
            own["text"] += choice["text"]
            own["tokens"] += choice["token_ids"]
            own["finish"] = choice["finish_reason"]
    return answer


def _whole(http: httpx.Client, body: Json) -> Json:
    return _answer(iter([http.post(ROUTE, json=body).raise_for_status().json()]))


def _oracle(http: httpx.Client, body: Json) -> Json:
    """With speculation off, and a cache of its own."""
    return _whole(http, body | {"num_speculative_tokens": 0, "cache_salt": f"oracle {body['seed']}"})


def _require(answer: Json, expected: Json, body: Json) -> None:
    if answer != expected:
        raise WrongAnswer(f"{body} gave {answer} and not {expected}")


def _check(http: httpx.Client, rng: random.Random, body: Json, expected: Json) -> None:
    _require(_answer(_chunks(http, body)) if rng.random() < 0.5 else _whole(http, body), expected, body)


def seeded(http: httpx.Client, rng: random.Random) -> None:
    body = _body(rng)
    _check(http, rng, body, _oracle(http, body))


def grammar(http: httpx.Client, rng: random.Random) -> None:
    schema = random_schema(random.Random(int(rng.paretovariate(0.6))), depth=1)  # mostly known, sometimes new
    body = _body(rng) | {"guided_json": schema}
    expected = _oracle(http, body)
    _check(http, rng, body, expected)
    for choice in expected.values():
        if choice["finish"] == "stop":
            jsonschema.validate(json.loads(choice["text"]), schema)


def prediction(http: httpx.Client, rng: random.Random) -> None:
    body = _body(rng)
    expected = _oracle(http, body)
    text = expected["0"]["text"]
    cut = rng.randint(0, len(text))
    _check(
        http, rng, body | {"prediction": {"type": "content", "content": f"{text[:cut]}x{text[cut + 3 :]}"}}, expected
    )


def abort(http: httpx.Client, rng: random.Random) -> None:
    body = _body(rng) | {"max_tokens": 2000, "ignore_eos": True}
    if rng.random() < 0.5:
        with contextlib.suppress(httpx.ReadTimeout):
            http.post(ROUTE, json=body, timeout=httpx.Timeout(60, read=rng.uniform(0.001, 0.3))).raise_for_status()
    else:
        _answer(chunk for _, chunk in zip(range(rng.randint(1, 20)), _chunks(http, body), strict=False))


def slow_reader(http: httpx.Client, rng: random.Random) -> None:
    """Its stream is larger than all the buffers on its way."""
    body = _body(rng) | {"max_tokens": 2000, "n": 8, "ignore_eos": True, "stop": None}

    def dawdling() -> Iterator[Json]:
        for number, chunk in enumerate(_chunks(http, body | {"logprobs": 20})):
            time.sleep(0 if number else rng.uniform(10, 40))
            yield chunk

    _require(_answer(dawdling()), _oracle(http, body), body)


def bad_request(http: httpx.Client, rng: random.Random) -> None:
    content = rng.choice(_BAD_BODIES)
    if (response := http.post(ROUTE, content=content)).status_code != 400:
        raise WrongAnswer(f"{content!r} gave {response.status_code}: {response.text}")


Client = Callable[[httpx.Client, random.Random], None]
QUICK_MIX: tuple[tuple[Client, float], ...] = ((seeded, 3), (grammar, 2), (prediction, 2), (abort, 2), (bad_request, 1))
