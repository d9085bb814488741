"""Live servers for tests, each on a private Ray, started by the commands that users type."""

import contextlib
import os
import socket
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from deployments.cli.private_ray import private_environment, private_folder

SCRIPTS = Path(sysconfig.get_path("scripts"))
_AMBIENT = ("RAY_ADDRESS", "FORERUN_API_KEY", "VLLM_API_KEY")
_CONNECTIONS = httpx.Limits(max_connections=None, keepalive_expiry=1)
# What docs/cluster.md advises for a cluster of one's own.
PROXY_ENVIRONMENT = {
    "RAY_SERVE_PROXY_USE_GRPC": "1",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_worker_niceness": "0",  # beside other tests, a proxy at nice 15 starts too slowly for Serve's check
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
}
START_SECONDS = 400  # generous, for a machine that is busy with something else


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=60, pause=0.1):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(pause)
    return value


def parse_samples(page):
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def total(samples, name, **labels):
    """The sum of the series that have this name, whatever its prefix, and these labels."""
    return sum(s.value for s in samples if s.name.partition(":")[2] == name and labels.items() <= s.labels.items())


class Server:
    def __init__(self, process, port, log):
        self.process = process
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=300, limits=_CONNECTIONS, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=self.http)
        self._log = log
        self._seen = set()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def health(self):
        """The status of /health, or None if nothing listens."""
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code

    def is_running(self):
        assert self.process.poll() is None, self.output
        self.processes()
        return True

    def wait_ready(self):
        wait_until(lambda: self.is_running() and self.health() == 200, START_SECONDS, pause=0.5)
        return self

    def wait_exit(self):
        wait_until(lambda: (self.processes(), self.process.poll())[1] is not None, START_SECONDS)
        return self.process.returncode

    def samples(self):
        return parse_samples(self.http.get("/metrics").text)

    def metric(self, name, **labels):
        return total(self.samples(), name, **labels)

    def held(self):
        samples = self.samples()
        return total(samples, "num_requests_running") + total(samples, "num_requests_waiting")

    def processes(self):
        """All that were ever seen below the command and still run, orphans included."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return [process for process in self._seen if _title(process)]

    def processes_titled(self, part):
        return [process for process in self.processes() if part in _title(process)]

    def process_titled(self, part):
        (process,) = self.processes_titled(part)
        return process

    def kill(self):
        processes = self.processes()
        self.process.kill()
        self.process.wait()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.http.close()


@contextlib.contextmanager
def forerun_serve(*words, port=None, cwd=None):
    """Yields at once; `wait_ready` or `wait_exit` comes next."""
    port = port or free_port()
    with started([SCRIPTS / "forerun", "serve", *words, f"--port={port}"], port, cwd, {}) as server:
        yield server


@contextlib.contextmanager
def serve_run(*words, port, cwd=None):
    """`serve run` would start a Ray that is open to the network, so it gets the environment of a private one."""
    command = [SCRIPTS / "serve", "run", "--address=local", *words]
    with (
        private_folder() as folder,
        started(command, port, cwd, private_environment(folder) | PROXY_ENVIRONMENT) as server,
    ):
        yield server


@contextlib.contextmanager
def started(command, port, cwd, variables, stdin=None):
    environment = {name: value for name, value in os.environ.items() if name not in _AMBIENT} | variables
    environment["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            command, cwd=cwd, env=environment, stdin=stdin, stdout=log, stderr=log, process_group=0
        )
        server = Server(process, port, Path(log.name))
        try:
            yield server
        finally:
            if process.poll() is None and not variables:
                process.terminate()  # `forerun serve` removes its folder
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(30)
            print(server.output)  # pytest shows it beside a failure
            server.kill()


def _title(process):
    """Empty for a process that has ended."""
    try:
        return " ".join(process.cmdline()) if process.is_running() else ""
    except psutil.Error:
        return ""
