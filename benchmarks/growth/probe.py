"""Sends jobs to a server of its own, and adds up what that and its grammar compilers spend on each."""

import asyncio
import contextlib
import json
import multiprocessing
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.growth import server
from benchmarks.growth.server import Spent
from engine.config import Config

Body = dict[str, Any] | bytes
_SAMPLE_SECONDS = 0.005


class Probe:
    def __init__(self, process: psutil.Process, connection: Connection) -> None:
        self._connection = connection
        self._url = connection.recv()
        self._compilers: list[psutil.Process] = []
        self.measure([[{"prompt": "a", "guided_regex": "a+", "max_tokens": 4}]])
        self._compilers = process.children()

    def measure(self, jobs: Sequence[Sequence[Body]]) -> tuple[Spent, list[httpx.Response]]:
        """The jobs run in turn, and the requests of each at once. The time is that of a mean job."""
        self._connection.send(True)
        self._connection.recv()
        forks: dict[int, tuple[float, int]] = {}
        responses = asyncio.run(self._run(jobs, forks))
        self._connection.send(True)
        spent: Spent = self._connection.recv()
        seconds = spent.seconds + sum(seconds for seconds, _ in forks.values())
        peak = spent.peak_bytes + max((size for _, size in forks.values()), default=0)
        return spent._replace(seconds=seconds / len(jobs), peak_bytes=peak), responses

    async def _run(self, jobs: Sequence[Sequence[Body]], forks: dict[int, tuple[float, int]]) -> list[httpx.Response]:
        sampling = asyncio.create_task(self._sample(forks))
        responses = []
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(base_url=self._url, timeout=None, limits=limits, trust_env=False) as client:
            for job in jobs:
                responses += await asyncio.gather(*(_post(client, body) for body in job))
        sampling.cancel()
        return responses

    async def _sample(self, forks: dict[int, tuple[float, int]]) -> None:
        """A fork that compiles leaves no account behind, so it is read while it lives."""
        while True:
            for compiler in self._compilers:
                for pid in Path(f"/proc/{compiler.pid}/task/{compiler.pid}/children").read_text().split():
                    with contextlib.suppress(psutil.Error):
                        fork = psutil.Process(int(pid))
                        size = _private_bytes(fork) - _private_bytes(compiler)
                        forks[fork.pid] = sum(fork.cpu_times()[:2]), max(size, forks.get(fork.pid, (0, 0))[1])
            await asyncio.sleep(_SAMPLE_SECONDS)


@contextlib.contextmanager
def start_probe(config: Config) -> Iterator[Probe]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=server.run, args=(config, theirs), daemon=True)
    process.start()
    theirs.close()
    yield Probe(psutil.Process(process.pid), ours)
    ours.send(False)
    process.join()


def _private_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


async def _post(client: httpx.AsyncClient, body: Body) -> httpx.Response:
    route = "chat/completions" if isinstance(body, dict) and "messages" in body else "completions"
    return await client.post(f"/v1/{route}", content=body if isinstance(body, bytes) else json.dumps(body))
