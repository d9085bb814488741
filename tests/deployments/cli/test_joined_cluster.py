"""`forerun serve` on a cluster that it did not start, with the Triton kernels under their interpreter."""

import json
import signal
import subprocess
import sys

import pytest

from deployments.cli.private_ray import private_environment, private_folder
from test_support.models import write_tiny_model
from test_support.server import PROXY_ENVIRONMENT, forerun_serve, wait_until

HEAD = """
import sys, ray
context = ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=2**27, log_to_driver=False)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.readline()
print(sum(actor["State"] == "ALIVE" for actor in ray._private.state.actors().values()), flush=True)
"""


@pytest.fixture
def head(monkeypatch):
    """A private Ray in a process of its own. It prints its address, and after a line of input its live actors.

    The shell has the exports that docs/cluster.md advises, and `forerun serve` inherits them.
    """
    with private_folder() as folder:
        for name, value in (private_environment(folder) | PROXY_ENVIRONMENT | {"TRITON_INTERPRET": "1"}).items():
            monkeypatch.setenv(name, value)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", HEAD], cwd=folder, text=True, **pipes) as process:
            yield process


def test_it_joins_a_cluster_drafts_on_triton_and_leaves_no_actor(head, tmp_path):
    pytest.importorskip("triton")
    model = write_tiny_model(tmp_path, num_hidden_layers=1)
    speculation = json.dumps({"method": "self", "quantization": "int8", "adaptive": False})
    flags = ["--address", head.stdout.readline().strip(), "--kernels=triton", "--speculative-config", speculation]
    flags += ["--root-path=/llm", "--allowed-origins=*"]
    with forerun_serve(str(model), *flags, "--num-gpu-blocks-override=32") as server:
        server.wait_ready()
        request = {"model": str(model), "prompt": "Hi", "max_tokens": 5, "temperature": 0, "ignore_eos": True}
        drafted, plain = (
            server.http.post("/v1/completions", json=request | more).json()
            for more in ({}, {"num_speculative_tokens": 0})
        )
        assert drafted["choices"] == plain["choices"]
        assert drafted["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"] > 0
        for path in "/llm/v1/models", "/v1/models":  # through Serve's proxy
            asked = {"origin": "https://app.example", "access-control-request-method": "GET"}
            for reply in server.http.options(path, headers=asked), server.http.get(path, headers=asked):
                assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, "*")
        assert "Kernels: triton" in server.output
        wait_until(lambda: "forerun is ready" in server.output)
        server.process.send_signal(signal.SIGTERM)
        assert server.wait_exit() == 0
    assert head.communicate("\n")[0].split()[-1] == "0"
