"""The jobs: those that grow, and those at or past a limit. No two share a prefix or a grammar."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.growth.probe import Body
from deployments.router.http.body import MAX_BYTES
from deployments.router.http.parsing import MAX_CONTAINERS, MAX_VALUES

CONTEXT = 1 << 16
_WORDS = "the and of to in is it that for with was on you be world cat return true false null".split()  # noqa: SIM905


class Growing(NamedTuple):
    name: str
    usual: int
    job: Callable[[int], list[Body]]


class Extreme(NamedTuple):
    name: str
    job: Callable[[], list[Body]]


def _text(words: int) -> str:
    """A word is one token."""
    return " ".join(random.choices(_WORDS, k=words))


def _request(**fields: Any) -> dict[str, Any]:
    prompt = {} if "messages" in fields else {"prompt": _text(16)}
    return prompt | {"max_tokens": 16, "ignore_eos": True, "temperature": 1, "seed": 0} | fields


def _messages(count: int) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[index % 2], "content": _text(16)} for index in range(count)]


def _stops(count: int, characters: int) -> list[str]:
    return [_text(characters)[: characters - 1] + "😀" for _ in range(count)]


def _schema(members: int, required: bool) -> dict[str, Any]:
    names = [f"field_{random.getrandbits(32):x}" for _ in range(members)]
    kinds = {"type": "string"}, {"type": "integer"}, {"type": "array", "items": {"enum": ["a", "b"]}}
    properties = {name: kinds[index % len(kinds)] for index, name in enumerate(names)}
    return {"type": "object", "properties": properties, "required": names if required else []}


def _with_tools(count: int) -> dict[str, Any]:
    tools = [{"function": {"name": f"tool_{index}", "parameters": _schema(5, True)}} for index in range(count)]
    return _request(messages=_messages(1), tools=tools, tool_choice="required")


def _padded(item: bytes, count: int) -> bytes:
    return b'{"prompt": "a", "max_tokens": 1, "extra": [%s]}' % b",".join([item] * count)


GROWING = (
    Growing("prompt, tokens", 4000, lambda size: [_request(prompt=_text(size))]),
    Growing("messages", 100, lambda size: [_request(messages=_messages(size))]),
    Growing("answer, tokens streamed", 150, lambda size: [_request(max_tokens=size, stream=True)]),
    Growing("stop strings of 40 characters", 6, lambda size: [_request(stop=_stops(size, 40), max_tokens=300)]),
    Growing("characters in each of 64 stop strings, n = 64", 400, lambda size: [_request(stop=_stops(64, size), n=64)]),
    Growing("prompts, n = 4", 12, lambda size: [_request(prompt=[_text(16) for _ in range(size)], n=4)]),
    Growing("schema, required members", 40, lambda size: [_request(guided_json=_schema(size, True))]),
    Growing("schema, optional members", 20, lambda size: [_request(guided_json=_schema(size, False))]),
    Growing("tools of 5 required parameters", 10, lambda size: [_with_tools(size)]),
    Growing("schema, enum values", 200, lambda size: [_request(guided_json={"enum": _stops(size, 20)})]),
    Growing("prediction, tokens", 4000, lambda size: [_request(prediction={"content": _text(size)})]),
    Growing("streams of 32 tokens", 16, lambda size: [_request(max_tokens=32, stream=True) for _ in range(size)]),
)

EXTREMES = (
    Extreme("a body past 32 MiB", lambda: [b" " * (MAX_BYTES + 1)]),
    Extreme("32 MiB of opening brackets", lambda: [b"[" * MAX_BYTES]),
    Extreme("32 MiB of empty objects", lambda: [_padded(b"{}", MAX_BYTES // 3 - 20)]),
    Extreme("as many small objects as allowed", lambda: [_padded(b'{"a":1,"b":2}', MAX_CONTAINERS - 2)]),
    Extreme("as many lists as allowed", lambda: [_padded(b"[]", MAX_CONTAINERS - 2)]),
    Extreme("as many numbers as allowed", lambda: [_padded(b"1.5e300", MAX_VALUES - 9)]),
    Extreme("a prompt of 2,000,000 token ids", lambda: [_request(prompt=[300] * 2_000_000)]),
    Extreme("a message of 30 MB", lambda: [_request(messages=[{"role": "user", "content": "a <|b " * 5_000_000}])]),
    Extreme("5,000,000 control characters", lambda: [_request(prompt="\x04" * 5_000_000)]),
    Extreme("24 prompts of 30 MB at once", lambda: [b'{"prompt": "%s"}' % (b"a b " * 7_500_000)] * 24),
    Extreme("1,024 prompts of 30,000 tokens", lambda: [_request(prompt=["~" * 30_000] * 1024)]),
    Extreme("a prediction of 30 MB", lambda: [_request(prediction={"content": "a b " * 7_500_000})]),
    Extreme("a schema of 20 MB", lambda: [_request(guided_json={"enum": ["a" * 16] * 1_000_000})]),
    Extreme("1,000,000 choices of text", lambda: [_request(guided_choice=["a" * 16] * 1_000_000)]),
    Extreme("1,000,000 stop strings", lambda: [_request(stop=["a"] * 1_000_000)]),
    Extreme(
        "64 stop strings of 16 KB, 1,024 choices",
        lambda: [_request(prompt=["a"] * 16, n=64, max_tokens=1, stop=["😀" * 4095 + chr(48 + n) for n in range(64)])],
    ),
)
