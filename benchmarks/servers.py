"""Starts the servers of a benchmark on loopback, and lets only one of them run at a time."""

import asyncio
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from deployments.cli.bench.client import Client, connect
from deployments.cli.bench.errors import BenchError
from deployments.cli.bench.traffic import Pace, play
from deployments.cli.bench.workloads import WARM_UP
from deployments.cli.processes import end

START_SECONDS = 600
STOP_SECONDS = 30
BREATH_SECONDS = 0.3


@dataclass(frozen=True)
class Setting:
    name: str
    command: tuple[str, ...]  # must take --host and --port
    settle_seconds: float = 5  # for what it does in the background once it is ready

    @property
    def serve_arguments(self) -> tuple[str, ...]:
        """Of one of forerun's servers."""
        return self.command[self.command.index("serve") + 1 :]


def forerun(name: str, model: str, *flags: str) -> Setting:
    program = (sys.executable, "-c", "import sys; from deployments.cli import main; sys.exit(main())")
    return Setting(name, (*program, "serve", model, *flags))


@dataclass
class Footprint:
    ready_seconds: float
    peak_bytes: int = 0  # of the server's largest process, which in forerun is the worker


class Server:
    def __init__(self, setting: Setting, log: Path) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._log = log
        command = [*setting.command, "--host", "127.0.0.1", "--port", str(port)]
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )

    async def wait_until_ready(self) -> float:
        began = time.monotonic()
        async with httpx.AsyncClient(trust_env=False) as http:
            while self._process.poll() is None and time.monotonic() - began < START_SECONDS:
                with suppress(httpx.HTTPError):
                    if (await http.get(f"{self.url}/health")).is_success:
                        return time.monotonic() - began
                await asyncio.sleep(0.25)
        raise BenchError(f"A server did not start; see {self._log}.")

    def send(self, number: signal.Signals) -> None:
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def peak_bytes(self) -> int:
        peak = 0
        for process in self.processes():
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                peak = max([peak, *(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM:"))])
        return peak

    def stop(self) -> None:
        processes = self.processes()
        self.send(signal.SIGCONT)
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        end(set(processes))

    def processes(self) -> list[psutil.Process]:
        if self._process.poll() is not None:
            return []
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]


class Servers:
    """Starts each server at its first turn. The others stand frozen meanwhile, since even an idle one takes time."""

    def __init__(self, logs: Path) -> None:
        self.footprints: dict[str, Footprint] = {}
        self._logs = logs
        self._alive: dict[Setting, Server] = {}

    @asynccontextmanager
    async def turn(self, setting: Setting) -> AsyncIterator[Client]:
        # Between turns all run for a moment, so that Ray's health checks never go unanswered for long.
        self._send_all(signal.SIGCONT)
        await asyncio.sleep(BREATH_SECONDS)
        self._send_all(signal.SIGSTOP, but=setting)
        server = self._alive.get(setting) or await self._start(setting)
        async with connect(server.url) as client:
            yield client
        footprint = self.footprints[setting.name]
        footprint.peak_bytes = max(footprint.peak_bytes, server.peak_bytes())

    def keep_only(self, settings: Collection[Setting]) -> None:
        for setting in [setting for setting in self._alive if setting not in settings]:
            self._alive.pop(setting).stop()

    async def _start(self, setting: Setting) -> Server:
        server = self._alive[setting] = Server(setting, self._logs / f"{setting.name}.log")
        self.footprints[setting.name] = Footprint(await server.wait_until_ready())
        await asyncio.sleep(setting.settle_seconds)
        async with connect(server.url) as client:
            await play(client, [WARM_UP], Pace())
        return server

    def _send_all(self, number: signal.Signals, but: Setting | None = None) -> None:
        for setting, server in self._alive.items():
            if setting != but:
                server.send(number)
