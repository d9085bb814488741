"""Router, scheduler and worker in one process without Ray, which reports what it has spent."""

import asyncio
import ctypes
import gc
import time
from collections.abc import AsyncGenerator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from engine.config import Config
from engine.local import LocalEngine
from engine.model.decoder import Decoder
from engine.protocol import Output
from engine.resolve import resolve
from engine.worker.startup import start_worker
from test_support.api import EngineBackend, serve

_TICK_SECONDS = 0.01


class Spent(NamedTuple):
    seconds: float  # of CPU, outside the model's forward pass
    peak_bytes: int  # above what was resident at the start
    pause_seconds: float  # the most CPU time that went by while the event loop stood still


class _Meter:
    def __init__(self) -> None:
        self.forward_seconds = 0.0
        self.reset()

    def reset(self) -> None:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or memory that an earlier job freed would hide this one's
        Path("/proc/self/clear_refs").write_text("5")
        self._resident = _peak_bytes()
        self._started = self._ticked = self._seconds()
        self._pause = 0.0

    def read(self) -> Spent:
        return Spent(self._seconds() - self._started, _peak_bytes() - self._resident, self._pause)

    async def watch_loop(self) -> None:
        while True:
            self._ticked = self._seconds()
            await asyncio.sleep(_TICK_SECONDS)
            self._pause = max(self._pause, self._seconds() - self._ticked)

    def _seconds(self) -> float:
        return time.process_time() - self.forward_seconds


def run(config: Config, parent: Connection) -> None:
    """Sends its URL. Then it answers each message with what was `Spent` since, when the next one comes."""
    meter, plan, forward = _Meter(), resolve(config), Decoder.forward

    def timed_forward(*arguments: Any, **options: Any) -> Any:
        """Attention is quadratic by nature, and would drown the rest."""
        started = time.thread_time()
        logits = forward(*arguments, **options)
        meter.forward_seconds += time.thread_time() - started
        return logits

    class WatchedBackend(EngineBackend):
        watching: asyncio.Task[None] | None = None

        def generate(self, *arguments: Any) -> AsyncGenerator[Output, None]:
            self.watching = self.watching or asyncio.create_task(meter.watch_loop())
            self.requests.clear()
            return super().generate(*arguments)

    with (
        mock.patch.object(Decoder, "forward", timed_forward),
        WatchedBackend(LocalEngine(start_worker(plan, threads=1))) as backend,
        serve(plan, backend) as served,
    ):
        gc.freeze()  # as each of the real processes does
        parent.send(str(served.http.base_url))
        while parent.recv():
            meter.reset()
            parent.send(None)
            parent.recv()
            time.sleep(2 * _TICK_SECONDS)  # for the tick that ends a last pause
            parent.send(meter.read())


def _peak_bytes() -> int:
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) << 10
