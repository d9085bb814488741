"""Tokens go from a replica to a router in one message a step, however many streams there are.

A request names its router's `Inbox`, and the replica that gets it opens a feed there. So a router is free to choose
any replica, and a feed is not a call that Serve would count as load or wait for while it drains.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence

from deployments.channel import Address, Channel, ChannelClosed, connect, listen
from engine.protocol import Output

Mailbox = asyncio.Queue[Output | Exception]


class Inbox:
    """The router's end: hands each output to the mailbox of its request."""

    def __init__(self) -> None:
        self._mailboxes: dict[str, Mailbox] = {}

    async def open(self, host: str) -> Address:
        self._server, address = await listen(host, self._sort)
        return address

    @contextlib.contextmanager
    def mailbox(self, request_ids: Sequence[str]) -> Iterator[Mailbox]:
        mailbox = Mailbox()
        self._mailboxes.update(dict.fromkeys(request_ids, mailbox))
        try:
            yield mailbox
        finally:
            for request_id in request_ids:
                del self._mailboxes[request_id]

    async def _sort(self, feed: Channel) -> None:
        while True:
            for output in await feed.receive():
                if mailbox := self._mailboxes.get(output.request_id):
                    mailbox.put_nowait(output)
                elif not output.finish:
                    feed.send(output.request_id)  # Serve can lose a cancellation that races with the call's start


class Feeds:
    """The replica's end: one feed for each router, open for as long as both live."""

    def __init__(self, on_closed: Callable[[Address], None], on_unwanted: Callable[[str], None]) -> None:
        self._on_unwanted = on_unwanted
        self._on_closed = on_closed
        self._channels: dict[Address, Channel] = {}
        self._connecting: dict[Address, asyncio.Task[None]] = {}
        self._watchers: set[asyncio.Task[None]] = set()

    async def open(self, router: Address) -> None:
        """Raises `ChannelClosed`."""
        if router in self._channels:
            return
        if router not in self._connecting:
            self._connecting[router] = asyncio.create_task(self._connect(router))
        await asyncio.shield(self._connecting[router])

    def send(self, router: Address, outputs: Sequence[Output]) -> None:
        if channel := self._channels.get(router):
            channel.send(outputs)

    async def _connect(self, router: Address) -> None:
        try:
            self._channels[router] = await connect(router)
        finally:
            del self._connecting[router]
        watcher = asyncio.create_task(self._watch(router))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

    async def _watch(self, router: Address) -> None:
        with contextlib.suppress(ChannelClosed):
            while True:
                self._on_unwanted(await self._channels[router].receive())
        self._channels.pop(router).close()
        self._on_closed(router)
