"""Compiles each grammar in a process of its own, which may hang, swell or crash without harm to the router."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from engine.errors import RequestError
from engine.grammar.spec import Compiled, GrammarSpec

BEGAN = struct.Struct("d")  # a child's first message: its `time.monotonic()`
WARM_UP_SECONDS = 300.0  # the fork server's imports, on a cold disk and a busy machine
REPLY_SECONDS = 5.0  # beyond the limit, for a large reply to travel


class Limits(NamedTuple):
    seconds: float
    memory_bytes: int


class Setup(NamedTuple):
    token_bytes: Sequence[bytes]
    special_ids: Collection[int]
    limits: Limits
    reads_gbnf: bool = False  # that takes xgrammar, and so torch


class Outcome(NamedTuple):
    result: Compiled | RequestError
    seconds: float


class SandboxLost(RuntimeError):
    """The fork server died or froze before it began on a grammar, so the grammar is not at fault."""


class Sandbox:
    """One fork server. It warms up in the background, and grammars sent meanwhile wait for it."""

    def __init__(self, setup: Setup) -> None:
        self._limits = setup.limits
        self._control, theirs = socket.socketpair()
        # The import path may have been set at run time, as Ray does. Thread pools would make forking unsafe.
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with theirs, tempfile.TemporaryFile() as setup_file:
            pickle.dump(setup, setup_file)
            setup_file.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "engine.grammar.forkserver", str(theirs.fileno())],
                stdin=setup_file,
                env=os.environ | environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    async def compile(self, spec: GrammarSpec) -> Outcome:
        loop = asyncio.get_running_loop()
        connection, theirs = socket.socketpair()
        with connection:
            connection.setblocking(False)
            try:
                with theirs:
                    socket.send_fds(self._control, [b"\0"], [theirs.fileno()])
                async with asyncio.timeout(WARM_UP_SECONDS):
                    (began,) = BEGAN.unpack(await loop.sock_recv(connection, BEGAN.size))
            except (OSError, struct.error) as error:
                raise SandboxLost("The process that compiles grammars is not running.") from error
            result = await self._exchange(connection, spec)
        seconds = time.monotonic() - began
        return Outcome(result or self._explain_silence(seconds), seconds)

    def close(self) -> None:
        """End the fork server and its children."""
        self._control.close()
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    async def _exchange(self, connection: socket.socket, spec: GrammarSpec) -> Compiled | RequestError | None:
        loop = asyncio.get_running_loop()
        reply = bytearray()
        try:
            async with asyncio.timeout(self._limits.seconds + REPLY_SECONDS):
                await loop.sock_sendall(connection, pickle.dumps(spec))
                while chunk := await loop.sock_recv(connection, 1 << 20):
                    reply += chunk
            return pickle.loads(reply)
        except (OSError, EOFError, pickle.UnpicklingError):
            return None

    def _explain_silence(self, seconds: float) -> RequestError:
        if seconds >= self._limits.seconds:
            return RequestError(f"The schema or grammar takes more than {self._limits.seconds:g} s to compile.")
        return RequestError("The schema or grammar crashed the compiler, or made it run out of memory.")
