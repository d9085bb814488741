"""Each example of docs/clients.md, with the real client and a real engine."""

import os
import re
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from deployments.settings.api_keys import read_api_keys
from engine.config import Config
from engine.local import LocalEngine
from engine.resolve import resolve
from engine.worker.startup import start_worker
from test_support.api import PATIENCE, EngineBackend, serve
from test_support.models import EOS_ID, TOOL_TOKENS, tiny_tokenizer, write_tiny_model

NAME = "HuggingFaceTB/SmolLM2-360M-Instruct"
PAGE = (Path(__file__).parents[1] / "docs" / "clients.md").read_text()
SECTIONS = {
    section.partition("\n")[0]: dict(re.findall(r"^```(\w+)\n(.*?)^```$", section, re.MULTILINE | re.DOTALL))
    for section in re.split(r"^##? ", PAGE, flags=re.MULTILINE)[1:]
}
SHARED = SECTIONS.pop("Clients and agents")["python"]
PROGRAMS = os.environ.get("AGENT_PROGRAMS")
THINKING = {"on": True, "off": False}.get(os.environ.get("CLIENTS_THINKING"))


@contextmanager
def served(config, backend=EngineBackend):
    plan = resolve(replace(config, served_model_name=(NAME,), api_key=read_api_keys("none", "key"), seed=0))
    with backend(LocalEngine(start_worker(plan))) as running, serve(plan, running) as server:
        server.http.headers["x-api-key"] = "none"
        yield server


def readdressed(text, server):
    return text.replace("http://127.0.0.1:8000", str(server.http.base_url).rstrip("/"))


@pytest.fixture(scope="module")
def real():
    config = Config(
        os.environ.get("CLIENTS_MODEL", NAME),
        max_model_len=2048,
        num_gpu_blocks_override=512,
        override_generation_config={"temperature": 0, "max_new_tokens": 1024},
        default_chat_template_kwargs=None if THINKING is None else {"enable_thinking": THINKING},
    )
    with served(config) as server:
        yield server


@pytest.mark.parametrize("client", [name for name, blocks in SECTIONS.items() if "python" in blocks])
def test_a_client_finishes_a_tool_loop_and_a_structured_answer(real, client, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    real.backend.requests.clear()
    names = {"__name__": __name__}
    exec(readdressed(SHARED + SECTIONS[client]["python"], real), names)
    print(f"{client}: {names['answer']!r}, {names['place']!r}")
    assert len(real.backend.requests) == 3
    assert "23" in names["answer"]
    assert (names["place"].city, names["place"].country) == ("Paris", "France")


class Terse(EngineBackend):
    """Makes a random model say a few tokens and call nothing, and notes each prompt's share from the cache."""

    def __init__(self, engine):
        super().__init__(engine)
        self.cached = {}

    async def generate(self, choices):
        (choice,) = choices
        bias = ((EOS_ID, 100.0), *((tiny_tokenizer().token_to_id(token), -100.0) for token in TOOL_TOKENS))
        sampling, stopping = replace(choice.sampling, logit_bias=bias), replace(choice.stopping, min_tokens=8)
        async for output in super().generate([replace(choice, sampling=sampling, stopping=stopping)]):
            self.cached[choice.id] = output.cached_tokens, len(choice.prompt)
            yield output


@pytest.mark.skipif(not PROGRAMS, reason="AGENT_PROGRAMS is not set")
@pytest.mark.parametrize("program", ["Codex", "Claude Code"])
def test_an_agents_second_turn_comes_from_the_prefix_cache(program, tmp_path):
    narrow = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "hidden_size": 16}
    folder = write_tiny_model(tmp_path / "model", max_position_embeddings=65536, **narrow)
    for name in ".codex", "project":
        (tmp_path / name).mkdir()
    with served(Config(str(folder), num_gpu_blocks_override=8192), Terse) as server:
        (tmp_path / ".codex" / "config.toml").write_text(readdressed(SECTIONS["Codex"]["toml"], server))
        path = os.pathsep.join([PROGRAMS, os.environ["PATH"]])
        result = subprocess.run(
            ["bash", "-e", "-c", readdressed(SECTIONS[program]["sh"], server)],
            env={"HOME": str(tmp_path), "PATH": path, "FORERUN_API_KEY": "none"},
            cwd=tmp_path / "project",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=2 * PATIENCE,
        )
    assert result.returncode == 0, result.stdout + result.stderr
    assert server.backend.refusals == []
    (_, first), (cached, second) = server.backend.cached.values()
    print(f"{program}: prompts of {first} and {second} tokens, {cached / second:.1%} of the second from the cache")
    assert cached >= 0.9 * second > 0.9 * first
