"""A router's end of its channel to one replica."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterator
from enum import Enum, auto

from prometheus_client import Metric

from deployments.router.routing.prefix_index import PrefixIndex
from deployments.wire.channel import Channel, ChannelClosed
from deployments.wire.messages import Hello, Report, Scrape, Scraped, Submit, ToRouter, Withdraw
from engine.protocol import Output

SILENT_BEATS = 4  # a scheduler never computes, so one that misses this many is frozen or cut off
MOST_UNREAD = 512  # outputs of one prompt
UNREAD_STEPS = 64  # but as many for each choice, so that a moment's stall of the router pauses none


class Break(Enum):
    """Why a replica will send no more of a prompt."""

    UNREAD = auto()  # its client reads too slowly
    LOST_WAITING = auto()  # before the worker had seen it
    LOST = auto()
    LOST_ALONE = auto()  # while it ran nothing else


class Mailbox(asyncio.Queue[Output | Break]):
    def __init__(self, request_ids: Collection[str], on_start: Callable[[str], None]) -> None:
        super().__init__()
        self.request_ids = request_ids
        self.on_start = on_start
        self.limit = max(MOST_UNREAD, UNREAD_STEPS * len(request_ids))
        self.started = False
        self.interrupted = False


class ReplicaLink:
    def __init__(self, channel: Channel, hello: Hello) -> None:
        self.channel = channel
        self.name, self.fingerprint, self.max_model_len = hello
        self.prefix_index = PrefixIndex()
        self.others = 0
        self.draining = False
        self.quiet_beats = 0
        self.draining_beats = 0
        self._quarantined: str | None = None
        self._mailboxes: dict[str, Mailbox] = {}  # by the id of each unfinished request
        self._scraped: asyncio.Future[list[Metric]] | None = None

    @property
    def own(self) -> int:
        return len(self._mailboxes)

    @property
    def load(self) -> int:
        return self.others + self.own

    @property
    def silent(self) -> bool:
        return self.quiet_beats >= SILENT_BEATS

    async def read(self) -> None:
        """Returns when either end has hung up."""
        with contextlib.suppress(ChannelClosed):
            while True:
                self._absorb(await self.channel.receive())

    @contextlib.contextmanager
    def running(
        self, submit: Submit, prefix_hashes: Collection[int], on_start: Callable[[str], None]
    ) -> Iterator[Mailbox]:
        """Leaving the block aborts the choices that have not finished."""
        mailbox = Mailbox([choice.id for choice in submit.choices], on_start)
        self.channel.send(submit)
        self._mailboxes.update(dict.fromkeys(mailbox.request_ids, mailbox))
        self.prefix_index.expect(prefix_hashes)
        try:
            yield mailbox
        finally:
            self.prefix_index.stop_expecting(prefix_hashes)
            self._withdraw(mailbox, aborted=True)

    def give_up(self) -> None:
        """Send every request on its way, the oldest first."""
        for mailbox in dict.fromkeys(self._mailboxes.values()):
            lost = Break.LOST if mailbox.started else Break.LOST_WAITING
            self._interrupt(mailbox, Break.LOST_ALONE if self._quarantined in mailbox.request_ids else lost)

    def scrape(self) -> asyncio.Future[list[Metric]]:
        """Scrapes that overlap share one answer."""
        if self._scraped is None:
            self._scraped = asyncio.get_running_loop().create_future()
            self.channel.send(Scrape())
        return self._scraped

    def _absorb(self, message: ToRouter) -> None:
        self.quiet_beats = 0
        match message:
            case Report():
                self.others, self._quarantined, self.draining = message.others, message.quarantined, message.draining
                self.prefix_index.follow(message.prefix_hashes)
                for request_id in message.started:
                    if (mailbox := self._mailboxes.get(request_id)) is not None:
                        mailbox.started = True
                        mailbox.on_start(request_id)
                for output in message.outputs:
                    self._deliver(output)
            case Scraped(families) if self._scraped:
                self._scraped.set_result(families)
                self._scraped = None

    def _deliver(self, output: Output) -> None:
        if (mailbox := self._mailboxes.get(output.request_id)) is None:
            return  # withdrawn
        mailbox.put_nowait(output)
        if output.finish:
            del self._mailboxes[output.request_id]
        if mailbox.qsize() > mailbox.limit:
            self._interrupt(mailbox, Break.UNREAD)

    def _interrupt(self, mailbox: Mailbox, reason: Break) -> None:
        self._withdraw(mailbox, aborted=False)
        mailbox.interrupted = True
        mailbox.put_nowait(reason)

    def _withdraw(self, mailbox: Mailbox, aborted: bool) -> None:
        if unfinished := tuple(each for each in mailbox.request_ids if self._mailboxes.pop(each, None) is not None):
            self.channel.send(Withdraw(unfinished, aborted))
