"""The manual's request examples, run against a real engine on a tiny model.

They are found by their looks: a `curl` command for the default address, a JSON block of bodies with `messages` or
`prompt`, and the Python blocks of a page that use `openai` or its `client`, in order.
"""

import json
import re
import shlex
import subprocess
import textwrap
from itertools import takewhile
from pathlib import Path

import pytest

from engine.config import Config
from engine.local import LocalEngine
from engine.resolve import resolve
from engine.worker.startup import start_worker
from test_support.api import PATIENCE, EngineBackend, serve
from test_support.models import write_tiny_model

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
del PAGES["clients.md"]  # its examples need a trained model, and have a test of their own
ADDRESS = re.compile(r"(?:http://)?(?:127\.0\.0\.1|localhost):8000")
HERMES = "{# Calls are JSON in <tool_call>. #}{% for message in messages %}{{ message.content }}\n{% endfor %}"


def blocks(*languages):
    for page, text in PAGES.items():
        for language, block in re.findall(r"^ *```(\w*)\n(.*?)^ *```$", text, re.MULTILINE | re.DOTALL):
            if language in languages:
                yield page, textwrap.dedent(block)


def curl_commands():
    for page, block in blocks("sh", "bash", "shell", "console", "text", ""):
        for command in re.findall(r"""^(?:\$ )?(curl (?:'[^']*'|"[^"]*"|\\\n|[^\n'"])*)""", block, re.MULTILINE):
            words = shlex.split(command.replace("\\\n", " "), comments=True)
            if ADDRESS.search(command):
                yield pytest.param(list(takewhile(lambda word: word not in ("|", ">", "&&"), words)), id=page)


def json_bodies():
    for page, block in blocks("json", "jsonl"):
        while re.search(r'"(messages|prompt)":', block):
            body, end = json.JSONDecoder().raw_decode(block := block.lstrip())
            block = block[end:]
            if "messages" in body or "prompt" in body:
                yield pytest.param(body, id=page)


def python_programs():
    programs = {}
    for page, block in blocks("python"):
        if re.search(r"openai|client\.", block):
            programs[page] = programs.get(page, "") + block
    return [pytest.param(program, id=page) for page, program in programs.items()]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("manual"), chat_template=HERMES, max_position_embeddings=1024)
    names = {name for text in PAGES.values() for name in re.findall(r'\bmodel"?(?:=|: ?)"([^"]+)"', text)}
    config = Config(str(folder), served_model_name=("tiny", *names), num_gpu_blocks_override=256, seed=0)
    plan = resolve(config)
    with EngineBackend(LocalEngine(start_worker(plan, threads=1))) as backend, serve(plan, backend) as served:
        yield served


def readdressed(text, server):
    return ADDRESS.sub(str(server.http.base_url).rstrip("/"), text)


def test_examples_of_each_kind_are_found():
    assert all([list(curl_commands()), list(json_bodies()), python_programs()])


@pytest.mark.parametrize("words", list(curl_commands()))
def test_a_curl_command_is_answered(server, words, tmp_path):
    command = [*(readdressed(word, server) for word in words), "--fail-with-body", "--noproxy", "*"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert 'data: {"error"' not in result.stdout


@pytest.mark.parametrize("body", list(json_bodies()))
def test_a_json_body_is_answered(server, body, caplog):
    response = server.http.post("/v1/chat/completions" if "messages" in body else "/v1/completions", json=body)
    assert response.status_code == 200, response.text
    assert "unknown request fields" not in caplog.text


@pytest.mark.parametrize("program", python_programs())
def test_the_python_of_a_page_runs(server, program, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    server.backend.requests.clear()
    exec(readdressed(program, server), {"__name__": "manual"})
    assert server.backend.requests
