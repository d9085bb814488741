import asyncio
import contextlib

import pytest

from deployments.wire.channel import ChannelClosed, connect, listen
from engine.protocol import Output, StepResult


async def echo(channel):
    while True:
        channel.send(await channel.receive())


def test_messages_of_any_size_arrive_whole_and_in_order():
    messages = [None, b"x" * 5_000_000, "é", StepResult(0, (Output("r", 1, 0, (2, 3)), Output("s", 4, 0)))]

    async def scenario():
        server, address = await listen("127.0.0.1", echo)
        with contextlib.closing(server), contextlib.closing(await connect(address)) as channel:
            for message in messages:
                channel.send(message)
            return [await channel.receive() for _ in messages]

    assert list(map(repr, asyncio.run(scenario()))) == list(map(repr, messages))


@pytest.mark.parametrize("secret", ["caller_secret", "listener_secret"])
def test_no_channel_opens_without_both_secrets(secret):
    async def scenario():
        server, address = await listen("127.0.0.1", echo)
        with contextlib.closing(server), pytest.raises(ChannelClosed):
            await connect(address._replace(**{secret: bytes(32)}))

    asyncio.run(scenario())
