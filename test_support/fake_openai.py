"""An OpenAI-compatible server on loopback that gives one answer, and remembers what it was asked."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def events(*payloads):
    lines = [json.dumps(payload, ensure_ascii=False) for payload in payloads]
    return "".join(f"data: {line}\r\n\r\n" for line in [*lines, "[DONE]"]).encode()


def chunk(delta, finish_reason=None, index=0):
    return {"choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}]}


def usage(completion_tokens, **extra):
    return {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": completion_tokens}, **extra}


def _prompt_usage(body, earlier):
    """A message is a token, and is cached if an earlier request with the same salt began alike."""
    messages = body["messages"]
    others = [other.get("messages", []) for other in earlier if other.get("cache_salt") == body.get("cache_salt")]
    cached = max((len(other) for other in others if other == messages[: len(other)]), default=0)
    return {"prompt_tokens": len(messages), "prompt_tokens_details": {"cached_tokens": cached}}


class FakeOpenAI(ThreadingHTTPServer):
    answer = "Hello,\u2028world"
    request_queue_size = 64

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.owner = "forerun"
        self.api_key = None
        self.plain_ending = ""
        self.bodies = []
        self.most_at_once = 0
        self._at_once = 0
        self._lock = threading.Lock()
        self.gather(1, after=0)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def gather(self, count, after):
        """After that many requests, answer only in groups of `count`."""
        self._group, self._after = threading.Barrier(count, timeout=20), after

    def complete(self, body):
        with self._lock:
            prompt = _prompt_usage(body, self.bodies) if "messages" in body else {}
            self.bodies.append(body)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        if len(self.bodies) > self._after:
            self._group.wait()
        with self._lock:
            self._at_once -= 1
        plain = body.get("num_speculative_tokens") == 0
        pieces = [*self.answer, self.plain_ending] if plain else [self.answer[:1], self.answer[1:]]
        drafts = {} if plain else {"lookup": {"drafted": 4, "accepted": 3}}
        last = usage(len(self.answer), metrics={"speculative_decoding": {"by_proposer": drafts}})
        last["usage"] |= prompt
        return events(*(chunk({"content": piece}) for piece in pieces), chunk({}, "stop"), last)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply(200, json.dumps({"data": [{"id": "fake", "owned_by": self.server.owner}]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        if body.get("prompt") == "refuse" or self.path != route:
            self._reply(400, b'{"error": {"message": "[/no] such thing"}}')
        else:
            self._reply(200, self.server.complete(body))

    def _reply(self, status, content):
        if self.server.api_key and self.headers["Authorization"] != f"Bearer {self.server.api_key}":
            status, content = 401, b"Who are you?"
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *message):
        pass
