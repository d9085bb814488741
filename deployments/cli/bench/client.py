"""Times one streamed request to an OpenAI-compatible server."""

import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

import httpx

from deployments.cli.bench.errors import BenchError
from deployments.cli.bench.workloads import Json

SILENCE_SECONDS = 600.0
CONNECT_SECONDS = 10.0
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
# What Python raises when a reply has another shape than the protocol's.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


class Steps(NamedTuple):
    """How an answer was decoded, by the names in a reply's `metrics`."""

    num_steps: int
    num_spec_steps: int
    num_draft_tokens: int
    num_draft_rows: int
    num_accepted_draft_tokens: int


@dataclass(frozen=True)
class Timing:
    """Times are seconds since the request was sent. Token counts are the server's, since a chunk may hold many."""

    first_token: float
    seconds: float
    chunks: int  # those that held text
    prompt_tokens: int
    completion_tokens: int
    answers: tuple[str, ...]  # one for each choice
    finish_reasons: tuple[str, ...]
    by_proposer: dict[str, dict[str, int]]  # `drafted` and `accepted` tokens
    cached_tokens: int | None = None  # of the prompt, if the server tells
    steps: Steps | None = None  # if the server tells
    content: str = ""  # of the first choice and without its thinking: what a client sends back in the next turn

    @property
    def decoding_rate(self) -> float | None:
        """Tokens a second after the first, or None if the answer came in one piece."""
        if self.chunks < 2 or self.seconds <= self.first_token:
            return None
        return (self.completion_tokens - len(self.answers)) / (self.seconds - self.first_token)

    def same_answer(self, other: "Timing") -> bool:
        mine = (self.answers, self.finish_reasons, self.completion_tokens)
        return mine == (other.answers, other.finish_reasons, other.completion_tokens)


@dataclass(frozen=True)
class Client:
    http: httpx.AsyncClient
    model: str
    is_forerun: bool
    clock: Callable[[], float] = time.perf_counter

    async def time_request(self, body: Json) -> Timing:
        route = "chat/completions" if "messages" in body else "completions"
        content = json.dumps({**body, "model": self.model, "stream": True, "stream_options": {"include_usage": True}})
        stream, sent = _Stream(), self.clock()
        try:
            async with self.http.stream("POST", route, content=content) as response:
                await _check_status(response)
                async for event in _events(response):
                    stream.add(event, self.clock() - sent)
            return stream.timing()
        except httpx.HTTPError as error:
            raise BenchError(f"The connection failed: {error!r}.") from error
        except MALFORMED as error:
            raise BenchError(f"The reply is not an OpenAI stream: {error!r}.") from error


@asynccontextmanager
async def connect(url: str, model: str | None = None, api_key: str | None = None) -> AsyncIterator[Client]:
    """`url` may end in /v1 or not. The model is the server's first unless one is named."""
    base = _base_url(url)
    headers = {"Content-Type": "application/json"}
    if api_key:
        if not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise BenchError("The API key has characters that a header cannot carry.")
        headers["Authorization"] = f"Bearer {api_key}"
    async with httpx.AsyncClient(
        base_url=base,
        headers=headers,
        timeout=httpx.Timeout(SILENCE_SECONDS, connect=CONNECT_SECONDS),
        # No request waits for a connection, and none meets one that the server has just closed as idle.
        limits=httpx.Limits(max_connections=None, keepalive_expiry=1.0),
        trust_env=base.host not in LOOPBACK_HOSTS,
    ) as http:
        owners = await _model_owners(http)
        yield Client(http, model or next(iter(owners)), "forerun" in owners.values())


def _base_url(url: str) -> httpx.URL:
    try:
        base = httpx.URL(url.rstrip("/").removesuffix("/v1") + "/v1/")
    except httpx.InvalidURL as error:
        raise BenchError(f"{url} is not a URL: {error}.") from error
    if base.scheme not in ("http", "https") or not base.host or (base.port or 0) > 65535:
        raise BenchError(f"{url} is not a URL like http://127.0.0.1:8000.")
    return base


async def _model_owners(http: httpx.AsyncClient) -> dict[str, str | None]:
    try:
        response = await http.get("models")
        await _check_status(response)
        owners = {model["id"]: model.get("owned_by") for model in response.json()["data"]}
    except httpx.HTTPError as error:
        raise BenchError(f"Cannot reach {http.base_url}: {error!r}.") from error
    except MALFORMED as error:
        raise BenchError(f"{http.base_url}models is not OpenAI's list of models.") from error
    if not owners:
        raise BenchError(f"{http.base_url} serves no model.")
    return owners


async def _check_status(response: httpx.Response) -> None:
    if response.is_success:
        return
    await response.aread()
    try:
        message = response.json()["error"]["message"]
    except MALFORMED:
        message = response.text[:200]
    raise BenchError(f"{response.url.path} answered {response.status_code}: {message}")


async def _events(response: httpx.Response) -> AsyncIterator[Json]:
    # Split as bytes: httpx's own lines also end at U+2028 and the like, which JSON strings may hold.
    rest = b""
    async for data in response.aiter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"data" and value.strip() != b"[DONE]":
                yield json.loads(value)


class _Stream:
    def __init__(self) -> None:
        self._arrivals: list[float] = []
        self._ended = 0.0
        self._answers: defaultdict[int, str] = defaultdict(str)
        self._content = ""
        self._finish_reasons: dict[int, str] = {}
        self._usage: Json | None = None
        self._speculation: Json = {}

    def add(self, event: Json, now: float) -> None:
        if error := event.get("error"):
            raise BenchError(f"The stream ended in an error: {error['message'] if isinstance(error, dict) else error}")
        self._usage = event.get("usage") or self._usage
        self._speculation = (event.get("metrics") or {}).get("speculative_decoding") or self._speculation
        for choice in event.get("choices") or ():
            index = choice.get("index", 0)
            if text := _text(choice):
                self._answers[index] += text
                self._arrivals.append(now)
            if index == 0:
                self._content += (choice.get("delta") or {}).get("content") or ""
            if reason := choice.get("finish_reason"):
                self._finish_reasons[index] = reason
                self._ended = now

    def timing(self) -> Timing:
        if not self._finish_reasons:
            raise BenchError("The stream ended before the answer did.")
        if self._usage is None:
            raise BenchError("The stream reports no usage, so its tokens cannot be counted.")
        indices = sorted(self._finish_reasons)
        cached = (self._usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        told = self._speculation.keys() >= set(Steps._fields)
        return Timing(
            first_token=min(self._arrivals, default=self._ended),
            seconds=self._ended,
            chunks=len(self._arrivals),
            prompt_tokens=int(self._usage["prompt_tokens"]),
            completion_tokens=int(self._usage["completion_tokens"]),
            answers=tuple(self._answers[index] for index in indices),
            finish_reasons=tuple(self._finish_reasons[index] for index in indices),
            by_proposer=self._speculation.get("by_proposer") or {},
            cached_tokens=None if cached is None else int(cached),
            steps=Steps(*(int(self._speculation[name]) for name in Steps._fields)) if told else None,
            content=self._content,
        )


def _text(choice: Json) -> str:
    """All that the model wrote in a chunk. The ids of tool calls are the server's invention, and left out."""
    delta = choice.get("delta") or {}
    parts = [choice.get("text"), delta.get("reasoning_content") or delta.get("reasoning"), delta.get("content")]
    for call in delta.get("tool_calls") or ():
        function = call.get("function") or {}
        parts += [function.get("name"), function.get("arguments")]
    return "".join(part for part in parts if part)
