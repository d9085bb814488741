import asyncio
import contextlib

import pytest

from deployments.channel import ChannelClosed, connect, listen
from deployments.feeds import Feeds, Inbox
from engine.protocol import Output


async def echo(channel):
    while True:
        channel.send(await channel.receive())


def test_messages_of_any_size_arrive_whole_and_in_order():
    messages = [None, b"x" * 5_000_000, "é", Output("r", 1, 0, (2, 3))]

    async def scenario():
        server, address = await listen("127.0.0.1", echo)
        with contextlib.closing(server), contextlib.closing(await connect(address)) as channel:
            for message in messages:
                channel.send(message)
            return [await channel.receive() for _ in messages]

    assert asyncio.run(scenario()) == messages


@pytest.mark.parametrize("secret", ["caller_secret", "listener_secret"])
def test_no_channel_opens_without_both_secrets(secret):
    async def scenario():
        server, address = await listen("127.0.0.1", echo)
        with contextlib.closing(server), pytest.raises(ChannelClosed):
            await connect(address._replace(**{secret: bytes(32)}))

    asyncio.run(scenario())


def test_one_message_reaches_the_mailbox_of_each_request_that_is_still_wanted_and_the_others_are_reported():
    outputs = [Output(id, 1, 0) for id in ("a-0", "gone", "b", "a-1")]

    async def scenario():
        unwanted = asyncio.Queue()
        inbox, feeds = Inbox(), Feeds(on_closed=lambda router: None, on_unwanted=unwanted.put_nowait)
        router = await inbox.open("127.0.0.1")
        await feeds.open(router)
        with inbox.mailbox(["a-0", "a-1"]) as a, inbox.mailbox(["b"]) as b:
            feeds.send(router, outputs)
            return [(await mailbox.get()).request_id for mailbox in (a, a, b)], await unwanted.get()

    assert asyncio.run(scenario()) == (["a-0", "a-1", "b"], "gone")


def test_requests_share_one_feed_and_the_replica_learns_when_its_router_goes():
    async def scenario():
        opened, closed = [], asyncio.Queue()

        async def leave_after_one_message(channel):
            opened.append(channel)
            await channel.receive()

        server, router = await listen("127.0.0.1", leave_after_one_message)
        feeds = Feeds(on_closed=closed.put_nowait, on_unwanted=closed.put_nowait)
        await asyncio.gather(*(feeds.open(router) for _ in range(5)))
        feeds.send(router, [])
        assert await closed.get() == router
        assert len(opened) == 1
        server.close()
        with pytest.raises(ChannelClosed):
            await feeds.open(router)

    asyncio.run(scenario())
