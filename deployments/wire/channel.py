"""A direct, ordered connection between two of the application's processes.

Ray starts, places and watches the processes. What they exchange at every step goes over a channel instead, because
a call through Ray costs milliseconds of a CPU that the kernels need.
"""

import asyncio
import contextlib
import hmac
import pickle
import secrets
import struct
from collections.abc import Awaitable, Callable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from deployments.wire.grammars import KnownGrammars

_LENGTH = struct.Struct("!Q")
_TABLES = ("outputs", "grants")
_SECRET_BYTES = 32
_HANDSHAKE_SECONDS = 30.0


class ChannelClosed(Exception):
    """The other end has gone, or was never reached."""


class Address(NamedTuple):
    """It travels only through Ray. Messages are pickled, so each end first proves that it has its secret."""

    host: str
    port: int
    caller_secret: bytes
    listener_secret: bytes


class _Table(NamedTuple):
    """Unpickles as a tuple of `kind`. Plain tuples pickle several times as fast as named ones."""

    kind: type
    rows: Sequence[tuple[object, ...]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _named_rows, (self.kind, list(map(tuple, self.rows)))


def _named_rows(kind: type, rows: list[tuple[object, ...]]) -> tuple[object, ...]:
    return tuple(map(tuple.__new__, repeat(kind), rows))


def _flattened(message: Any) -> object:
    """For the fields that have a row for each stream."""
    for name in _TABLES:
        if rows := getattr(message, name, None):
            return message._replace(**{name: _Table(type(rows[0]), rows)})
    return message


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._sent, self._received = KnownGrammars(), KnownGrammars()
        writer.transport.set_write_buffer_limits(0)

    def send(self, message: object) -> None:
        """Never waits. A closed channel drops the message, and `receive` tells."""
        if not self._writer.is_closing():
            body = pickle.dumps(_flattened(self._sent.exchange(message, sending=True)), pickle.HIGHEST_PROTOCOL)
            self._writer.write(_LENGTH.pack(len(body)) + body)

    @property
    def unsent_bytes(self) -> int:
        return self._writer.transport.get_write_buffer_size()

    async def flush(self) -> None:
        """Wait until all that was sent has left, as a process must before it blocks its event loop."""
        with contextlib.suppress(OSError):
            await self._writer.drain()

    async def receive(self) -> Any:
        (length,) = _LENGTH.unpack(await self._read(_LENGTH.size))
        return self._received.exchange(pickle.loads(await self._read(length)), sending=False)

    def close(self) -> None:
        """What the other end cannot take now is dropped, since it may never read again."""
        self._writer.transport.abort()

    async def exchange_secrets(self, *, show: bytes, expect: bytes, first: bool) -> None:
        if first:
            self._writer.write(show)
        if not hmac.compare_digest(await self._read(len(expect)), expect):
            raise ChannelClosed("The other end does not have the secret.")
        if not first:
            self._writer.write(show)

    async def _read(self, count: int) -> bytes:
        try:
            return await self._reader.readexactly(count)
        except (asyncio.IncompleteReadError, OSError) as error:
            raise ChannelClosed("The other end has gone.") from error


async def listen(host: str, serve: Callable[[Channel], Awaitable[None]]) -> tuple[asyncio.Server, Address]:
    """Run `serve` for each caller that has the address. Its channel closes when it returns."""
    caller_secret, listener_secret = secrets.token_bytes(_SECRET_BYTES), secrets.token_bytes(_SECRET_BYTES)

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ends = ChannelClosed, TimeoutError, asyncio.CancelledError  # Python 3.11 would log the last as a failure
        with contextlib.closing(Channel(reader, writer)) as channel, contextlib.suppress(*ends):
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                await channel.exchange_secrets(show=listener_secret, expect=caller_secret, first=False)
            await serve(channel)

    server = await asyncio.start_server(accept, host, 0)
    return server, Address(host, server.sockets[0].getsockname()[1], caller_secret, listener_secret)


async def connect(address: Address) -> Channel:
    with contextlib.ExitStack() as on_failure:
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                channel = Channel(*await asyncio.open_connection(address.host, address.port))
                on_failure.callback(channel.close)
                await channel.exchange_secrets(show=address.caller_secret, expect=address.listener_secret, first=True)
        except OSError as error:
            raise ChannelClosed(f"Port {address.port} of {address.host} cannot be reached.") from error
        on_failure.pop_all()
    return channel
