"""Pages of other origins, in a real browser too, and a proxy's path."""

import asyncio
import functools
import html
import http.server
import json
import os
import re
import shutil
import subprocess
import threading
from dataclasses import replace

import httpx
import pytest

from deployments.router.routes import create_app
from deployments.settings.reading import read_keys
from test_support.api import HELLO, PATIENCE, ScriptedBackend, saying, serve

KEY = {"authorization": "Bearer key"}
ORIGIN = "https://app.example"
ASKED = "anthropic-beta,anthropic-version,authorization,content-type,x-api-key,x-stainless-os"
CHAT = "/v1/chat/completions"

# Its script reads the stream piece by piece, and the answer goes on only once the page has the first piece.
PAGE = """<!doctype html><meta charset="utf-8"><pre></pre><img src="/until-done"><script type="module">
const ask = (url, key) => fetch(url + "/v1/chat/completions", {
  method: "POST",
  headers: {"Authorization": "Bearer " + key, "Content-Type": "application/json", "anthropic-version": "2023-06-01"},
  body: JSON.stringify({messages: [{role: "user", content: "Hello"}], stream: true}),
});
const urls = new URLSearchParams(location.search), seen = {};
try {
  const reader = (await ask(urls.get("open"), "key")).body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  for (let piece; !(piece = await reader.read()).done; await fetch("/has-read")) text += piece.value;
  const chunks = text.split("\\n\\n").filter(event => event.startsWith("data: {"));
  seen.answer = chunks.map(event => JSON.parse(event.slice(6)).choices[0].delta.content ?? "").join("");
  seen.wrongKey = (await (await ask(urls.get("open"), "wrong")).json()).error.code;
  seen.closed = await ask(urls.get("closed"), "key").then(reply => reply.status, error => error.name);
} catch (error) {
  seen.error = String(error);
}
document.querySelector("pre").textContent = JSON.stringify(seen);
await fetch("/done");
</script>"""


@pytest.fixture
def plan_with(api_plan):
    def plan_with(**keys):
        keys |= {"model": api_plan.config.model, "api_key": "key"}
        return replace(api_plan, config=read_keys(keys))

    return plan_with


def preflight(server, origin=ORIGIN, method="POST"):
    headers = {"origin": origin, "access-control-request-method": method, "access-control-request-headers": ASKED}
    return server.http.options(CHAT, headers=headers)


def allowed(response):
    return response.headers.get("access-control-allow-origin")


def test_no_origin_is_allowed_unless_it_is_listed(plan_with):
    for keys in {}, {"allowed_origins": '["https://other.example"]'}:
        with serve(plan_with(**keys), ScriptedBackend()) as server:
            assert preflight(server).is_error
            assert allowed(server.http.get("/v1/models", headers=KEY | {"origin": ORIGIN})) is None


@pytest.mark.parametrize("origin", ["*", ORIGIN])
def test_a_preflight_needs_no_key_and_every_reply_is_readable(plan_with, origin):
    with serve(plan_with(allowed_origins=json.dumps([origin])), ScriptedBackend()) as server:
        asked = preflight(server)
        assert (asked.status_code, allowed(asked), asked.headers["access-control-allow-headers"]) == (
            200,
            origin,
            ASKED,
        )
        assert "access-control-allow-credentials" not in asked.headers

        server.http.headers["origin"] = ORIGIN
        replies = [server.chat()]
        server.http.headers.update(KEY)
        replies += [server.chat(), server.chat(stream=True), server.chat(n=0), server.http.get("/nowhere")]
        server.backend.play(ZeroDivisionError())
        replies.append(server.chat())
    assert [reply.status_code for reply in replies] == [401, 200, 200, 400, 404, 500]
    assert replies[-1].json()["error"]["type"] == "server_error"
    for reply in replies:
        assert allowed(reply) == origin
        assert "x-request-id" in reply.headers["access-control-expose-headers"]


def test_methods_headers_and_credentials_follow_their_flags(plan_with):
    keys = {"allowed_origins": ORIGIN, "allowed_methods": ["POST"], "allow_credentials": True}
    with serve(plan_with(**keys), ScriptedBackend()) as server:
        assert preflight(server).headers["access-control-allow-credentials"] == "true"
        assert preflight(server, method="GET").text == "Disallowed CORS method"
    with serve(plan_with(**keys, allowed_headers=["authorization"]), ScriptedBackend()) as server:
        assert preflight(server).text == "Disallowed CORS headers"


@pytest.mark.parametrize("root", ["/llm", "/team/llm/", "/v", "/he"])
def test_a_proxy_may_strip_the_root_path_or_leave_it(plan_with, root):
    with serve(plan_with(root_path=root), ScriptedBackend()) as server:
        root = root.rstrip("/")
        for prefix in "", root:
            assert server.http.get(f"{prefix}/health").status_code == 200
            assert server.http.post(prefix + CHAT, json={"messages": HELLO}).status_code == 401
            assert server.http.post(prefix + CHAT, json={"messages": HELLO}, headers=KEY).status_code == 200
            assert f"'{root}/openapi.json'" in server.http.get(f"{prefix}/docs", headers=KEY).text
        assert server.http.get("/openapi.json", headers=KEY).json()["servers"] == [{"url": root}]


def test_the_root_path_goes_before_a_route_prefix_of_serve(plan_with):
    async def documents():
        transport = httpx.ASGITransport(create_app(plan_with(root_path="/llm"), ScriptedBackend()), root_path="/app")
        async with httpx.AsyncClient(transport=transport, base_url="http://server", headers=KEY) as client:
            return (await client.get("/app/docs")).text

    assert "'/llm/app/openapi.json'" in asyncio.run(documents())


class Site(http.server.BaseHTTPRequestHandler):
    """The page has not loaded before its image has, and so before its script is done."""

    def __init__(self, events, *arguments):
        self.events = events
        super().__init__(*arguments)

    def do_GET(self):
        if self.path in self.events:
            self.events[self.path].set()
        elif self.path == "/until-done":
            self.events["/done"].wait(PATIENCE)
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()
        self.wfile.write(PAGE.encode())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_page_on_another_origin_streams_an_answer_in_chromium(plan_with, tmp_path):
    events = {"/has-read": threading.Event(), "/done": threading.Event()}

    def script(request):
        first, *rest = saying("Hello there, page.")
        yield first
        while not events["/has-read"].is_set():
            yield 0.01
        yield from rest

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Site, events)) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        origin = f"http://127.0.0.1:{site.server_port}"
        with (
            serve(plan_with(allowed_origins=origin), ScriptedBackend()) as opened,
            serve(plan_with(), ScriptedBackend()) as closed,
        ):
            opened.backend.script = script
            command = ["chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
            command += ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
            command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"--user-data-dir={tmp_path}"]
            command += ["--no-sandbox"] * (os.geteuid() == 0)
            command += ["--dump-dom", f"{origin}/?open={opened.http.base_url}&closed={closed.http.base_url}"]
            browser = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        site.shutdown()
    shown = re.search("<pre>(.+)</pre>", browser.stdout)
    assert shown, browser.stderr
    seen = json.loads(html.unescape(shown[1]))
    assert seen == {"answer": "Hello there, page.", "wrongKey": "invalid_api_key", "closed": "TypeError"}
    assert closed.backend.requests == []
