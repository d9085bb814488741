"""A start that fails is one sentence and a non-zero exit, and a start that is interrupted leaves nothing."""

import os
import signal
import socket
import subprocess
from importlib.metadata import version

from test_support.models import write_tiny_model
from test_support.server import SCRIPTS, forerun_serve, free_port, serve_run, wait_until


def complaint(server):
    """The one line of a failed start that is not a log line."""
    assert server.wait_exit() == 1
    assert server.processes() == []
    (line,) = [line for line in server.output.splitlines() if " INFO " not in line and "Running import" not in line]
    assert line.startswith("forerun: ")
    return line


def test_the_version_is_the_installed_one():
    assert subprocess.check_output([SCRIPTS / "forerun", "--version"], text=True) == f"forerun {version('forerun')}\n"


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as other, forerun_serve("m", port=other.getsockname()[1]) as server:
        assert f"--port {other.getsockname()[1]}: Address already in use" in complaint(server)


def test_a_missing_model(tmp_path):
    with forerun_serve(tmp_path / "absent") as server:
        assert "absent" in complaint(server)


def test_a_cache_too_small_for_the_context_under_serve_run(tmp_path):
    keys = [f"model={write_tiny_model(tmp_path)}", "num_gpu_blocks_override=2", "max_model_len=512"]
    with serve_run("deployments.app:build", *keys, port=free_port()) as server:
        assert "KV cache" in complaint(server)


def test_weights_that_only_the_worker_finds_broken(tmp_path):
    (write_tiny_model(tmp_path) / "model.safetensors").write_bytes(b"not tensors")
    with forerun_serve(tmp_path) as server:
        line = complaint(server)
        assert "model.safetensors" in line
        assert "StartupError" not in line
        assert server.output.count("Loading") <= 1


def test_ctrl_c_while_ray_starts(tmp_path):
    with forerun_serve(write_tiny_model(tmp_path)) as server:
        wait_until(lambda: len(server.processes()) >= 6, 200)
        os.killpg(server.process.pid, signal.SIGINT)  # a terminal signals the whole group
        assert server.wait_exit() == 0
        assert server.processes() == []
        assert "Traceback" not in server.output
