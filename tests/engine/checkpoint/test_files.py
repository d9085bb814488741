"""Fetching by hub name, from a stand-in hub on loopback."""

import hashlib
import logging
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from engine.checkpoint import progress
from engine.checkpoint.config_json import model_spec, read_settings
from engine.checkpoint.files import ModelFiles, fetch_weights
from engine.config import Config, SpeculativeConfig
from engine.errors import StartupError
from engine.resolve import resolve
from test_support.models import write_tiny_model

FIRST, SECOND = "a" * 40, "b" * 40
NAME = "team/model"


class Hub(BaseHTTPRequestHandler):
    """Serves /team/MODEL/resolve/REVISION/FILE from `server.root`, where a commit may have a folder of its own."""

    def do_HEAD(self):
        server = self.server
        server.asked.append(self.path)
        _, _, model, _, revision, name = self.path.split("/", 5)
        commit = server.main if revision == "main" else revision
        path = server.root / (model if commit == FIRST else f"{model}@{commit}") / name
        checks = {"RepoNotFound": (server.root / model).is_dir(), "RevisionNotFound": commit in (FIRST, SECOND)}
        error = next((code for code, passed in (checks | {"EntryNotFound": path.is_file()}).items() if not passed), "")
        failure = server.failing.get(name, server.failing.get("*"))
        body = b"" if error or failure else path.read_bytes()
        self.send_response(failure or (404 if error else 200))
        if not failure:
            self.send_header("X-Error-Code", error)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.asked, server.main, server.failing = tmp_path, [], FIRST, {}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)  # between its retries
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def fetch(hub, name=NAME, revision=None):
    files = ModelFiles.locate(name, revision, str(hub.root / "downloads"))
    return fetch_weights(model_spec(files, read_settings(files, {}), "auto"), files.download_dir)


@pytest.mark.parametrize("shards", [1, 3])
def test_weights_are_downloaded_once_and_then_found_offline(hub, monkeypatch, shards):
    folder = write_tiny_model(hub.root / "model", shards=shards)
    paths = fetch(hub)
    assert [path.read_bytes() for path in paths] == [path.read_bytes() for path in sorted(folder.glob("*.safetensors"))]
    assert all(path.is_relative_to(hub.root / "downloads") for path in paths)

    hub.asked.clear()
    assert fetch(hub) == paths
    assert hub.asked == ["/team/model/resolve/main/config.json"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch(hub) == paths


def test_a_missing_model_or_revision_is_named(hub, folder, monkeypatch):
    with pytest.raises(StartupError, match="'team/other' is neither a folder nor on the hub"):
        fetch(hub, "team/other")
    with pytest.raises(StartupError, match="has no revision 'v2'"):
        fetch(hub, revision="v2")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match=r"'team/model' has no config\.json in the download cache"):
        fetch(hub)


def test_without_a_terminal_a_slow_download_logs_plain_lines(hub, folder, monkeypatch, caplog, capsys):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    with caplog.at_level(logging.INFO, "forerun"):
        fetch(hub)
    assert any("model.safetensors: " in line and line.isprintable() for line in caplog.messages)
    assert "\r" not in capsys.readouterr().err


def deploy(hub, **settings):
    return resolve(Config(NAME, download_dir=str(hub.root / "downloads"), **settings))


@pytest.fixture
def model(hub):
    folder = write_tiny_model(hub.root / "model")
    (folder / "generation_config.json").write_text('{"temperature": 0.25}')
    return folder


def test_a_replica_loads_the_commit_of_the_deployment_after_the_branch_has_moved(hub, model):
    draft = write_tiny_model(hub.root / "draft", seed=1)
    plan = deploy(hub, speculative_config=SpeculativeConfig(model="team/draft"))
    for name in "model", "draft":
        write_tiny_model(hub.root / f"{name}@{SECOND}", seed=2)
    hub.main = SECOND
    assert deploy(hub).target.revision == SECOND
    for cache in "downloads", "another node's":
        for spec, folder in zip(plan.models, (model, draft), strict=True):
            (path,) = fetch_weights(spec, str(hub.root / cache))
            assert path.read_bytes() == (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("status", [403, 429, 500, 503])
@pytest.mark.parametrize(
    "name",
    ["config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja", "model.safetensors"],
)
def test_an_error_of_the_hub_is_named_and_is_no_missing_file(hub, model, name, status):
    hub.failing[name] = status
    with pytest.raises(StartupError, match=f"^{name} of 'team/model' cannot be fetched, .* answered {status} "):
        fetch_weights(deploy(hub).target, str(hub.root / "downloads"))


def test_a_mirrors_bare_404_is_a_missing_file(hub, model):
    hub.failing["generation_config.json"] = 404
    assert deploy(hub).sampling_defaults.temperature == 1


@pytest.mark.parametrize("status", [401, 429, 503])
def test_a_model_in_the_cache_starts_while_the_hub_fails_and_the_log_says_so(hub, model, caplog, status):
    plan = deploy(hub)
    hub.failing["*"] = status
    assert deploy(hub) == plan
    assert f"team/model comes from the download cache, since the hub answered {status}" in caplog.text


def test_without_a_network_the_log_names_settings_that_the_cache_lacks(hub, model, caplog, monkeypatch):
    assert deploy(hub).sampling_defaults.temperature == 0.25
    next(hub.root.glob("downloads/*/snapshots/*/generation_config.json")).unlink()
    with socket.socket() as dead_end:  # bound, but not listening
        dead_end.bind(("127.0.0.1", 0))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(str(hub.server_port), str(dead_end.getsockname()[1]))
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert deploy(hub).sampling_defaults.temperature == 1
    assert "since the request to the hub failed" in caplog.text
    assert "The download cache has no generation_config.json of team/model" in caplog.text


def test_a_tokenizer_on_the_hub_needs_no_config_json(hub, model):
    (write_tiny_model(hub.root / "words", chat_template="{{ 1 }}") / "config.json").unlink()
    assert deploy(hub, tokenizer="team/words").tokenizer.chat_template == "{{ 1 }}"
