"""Fetching by hub name, from a stand-in hub on loopback."""

import hashlib
import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from engine.checkpoint import progress
from engine.checkpoint.config_json import model_spec, read_settings
from engine.checkpoint.files import ModelFiles, fetch_weights
from engine.errors import StartupError
from test_support.models import write_tiny_model


class Hub(BaseHTTPRequestHandler):
    """Serves /team/MODEL/resolve/main/FILE from `server.root`."""

    def do_HEAD(self):
        self.server.asked.append(self.path)
        *_, model, _, revision, name = self.path.split("/")
        path = self.server.root / model / name
        checks = {"RepoNotFound": path.parent.is_dir(), "RevisionNotFound": revision == "main"}
        error = next((code for code, passed in (checks | {"EntryNotFound": path.is_file()}).items() if not passed), "")
        body = b"" if error else path.read_bytes()
        self.send_response(404 if error else 200)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", "c" * 40)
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
        server.root, server.asked = tmp_path, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def fetch(hub, name="team/model", revision=None):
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
