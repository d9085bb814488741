"""The HTTP surface on a real uvicorn, over a scripted backend or a real engine."""

import asyncio
import json
import queue
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import openai
import uvicorn
from fastapi import FastAPI

from deployments.router.admission import Admission
from deployments.router.routes import create_app
from engine.protocol import Finish, Output
from test_support.models import tiny_tokenizer

PATIENCE = 120
HELLO = [{"role": "user", "content": "Hello"}]


class RecordingBackend:
    def __init__(self):
        self.is_healthy = True
        self.max_model_len = None
        self.capacity = 100_000
        self.admission = Admission(lambda: self.capacity)
        self.refusals = []
        self.compilations = []
        self.requests = []
        self.running = set()

    @contextmanager
    def _recorded(self, choices):
        self.requests += choices
        self.running |= {choice.id for choice in choices}
        try:
            yield
        finally:
            self.running -= {choice.id for choice in choices}

    async def healthy(self):
        return self.is_healthy

    async def metrics(self):
        return f"requests_total {len(self.requests)}\n".encode()

    def grammar_compiled(self, seconds):
        self.compilations.append(seconds)

    def refused(self, reason):
        self.refusals.append(reason)


class ScriptedBackend(RecordingBackend):
    """`script(request)` gives each choice's steps: fields of an `Output`, seconds to wait, or an error to raise."""

    def __init__(self):
        super().__init__()
        self.reset()

    def reset(self):
        self.is_healthy = True
        self.requests.clear()
        self.play(*saying("Hello"))

    def play(self, *steps):
        self.script = lambda request: steps

    async def generate(self, choices):
        with self._recorded(choices):
            for choice in choices:
                for step in self.script(choice):
                    if isinstance(step, Exception):
                        raise step
                    if isinstance(step, dict):
                        yield Output(**{"request_id": choice.id, "computed": 0, "cached_tokens": 0, **step})
                    else:
                        await asyncio.sleep(step)


def tokens_of(text):
    return tuple(tiny_tokenizer().encode(text).ids)


def saying(text, per_step=1, finish=None):
    """The steps of an answer in the tiny models' tokens."""
    tokens = tokens_of(text)
    steps = [{"tokens": tokens[start : start + per_step]} for start in range(0, len(tokens), per_step)]
    steps[-1]["finish"] = finish or Finish("stop")
    return steps


class EngineBackend(RecordingBackend):
    """Steps a `LocalEngine` on a thread, for as long as its `with` block lasts."""

    def __init__(self, engine):
        super().__init__()
        self.engine = engine
        self._commands = queue.SimpleQueue()
        self._listeners = {}
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._commands.put(None)
        self._thread.join(PATIENCE)

    async def generate(self, choices):
        loop, outputs = asyncio.get_running_loop(), asyncio.Queue()
        for choice in choices:
            self._listeners[choice.id] = lambda output: loop.call_soon_threadsafe(outputs.put_nowait, output)
        self._commands.put(lambda: self.engine.scheduler.add(choices))
        with self._recorded(choices):
            try:
                unfinished = len(choices)
                while unfinished:
                    output = await outputs.get()
                    unfinished -= output.finish is not None
                    yield output
            finally:
                self._commands.put(lambda: [self.engine.scheduler.abort(choice.id) for choice in choices])

    def _run(self):
        while True:
            while self.engine.scheduler.idle or not self._commands.empty():
                if (command := self._commands.get()) is None:
                    return
                command()
            for output in self.engine.step():
                self._listeners[output.request_id](output)


@dataclass
class Served:
    app: FastAPI
    backend: RecordingBackend
    model: str
    http: httpx.Client
    client: openai.OpenAI

    def chat(self, messages=HELLO, **fields):
        return self.http.post("/v1/chat/completions", json={"messages": messages, **fields})

    def complete(self, prompt="Hello", **fields):
        return self.http.post("/v1/completions", json={"prompt": prompt, **fields})

    def respond(self, input="Hello", **fields):
        return self.http.post("/v1/responses", json={"input": input, **fields})

    def message(self, messages=HELLO, **fields):
        return self.http.post("/v1/messages", json={"messages": messages, **fields})

    def anthropic(self, api_key="none"):
        import anthropic  # it takes a second, and few tests need it

        transport = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(
            base_url=str(self.http.base_url), api_key=api_key, max_retries=0, http_client=transport
        )

    def last_prompt(self):
        return self.http.post("/detokenize", json={"tokens": self.backend.requests[-1].prompt}).json()["prompt"]


@contextmanager
def serve(plan, backend):
    app = create_app(plan, backend)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            transport = openai.DefaultHttpxClient(trust_env=False)
            with (
                httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http,
                openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=transport) as client,
            ):
                yield Served(app, backend, plan.model_names[0], http, client)
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def chunks_of(response):
    """The events of a well-formed stream, less its end mark."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, end, rest = response.text.split("\n\n")
    assert (end, rest) == ("data: [DONE]", "")
    return [strict_json(event.removeprefix("data: ")) for event in events]


def events_of(response):
    """The events of a stream in which each is named after its type."""
    assert response.status_code == 200, response.text
    *blocks, rest = response.text.split("\n\n")
    assert rest == ""
    events = [strict_json(block.partition("\ndata: ")[2]) for block in blocks]
    assert [block.partition("\n")[0] for block in blocks] == [f"event: {event['type']}" for event in events]
    return events


def refusal_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error
