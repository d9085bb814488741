import asyncio
import contextlib
import random

import pytest

from deployments.wire import grammars
from deployments.wire.channel import ChannelClosed, connect, listen
from deployments.wire.messages import Submit
from engine.protocol import Grammar, Output, Request, Sampling, Step, StepResult, Stopping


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


def with_grammar(number):
    return Request("r", (1,), Sampling(), Stopping(1), grammar=Grammar(str(number), f"{number}" * 10_000))


def echoed(messages):
    """What comes back, and how many bytes went out."""

    async def scenario():
        server, address = await listen("127.0.0.1", echo)
        with contextlib.closing(server), contextlib.closing(await connect(address)) as channel:
            write, sizes = channel._writer.write, []
            channel._writer.write = lambda data: (sizes.append(len(data)), write(data))
            for message in messages:
                channel.send(message)
            return [await channel.receive() for _ in messages], sum(sizes)

    return asyncio.run(scenario())


@pytest.mark.parametrize(("empty", "field"), [(Submit((), False, 0), "choices"), (Step(0), "arrivals")])
def test_a_grammar_crosses_once_and_its_requests_share_one_copy(empty, field):
    messages = [empty._replace(**{field: (with_grammar(7),)}) for _ in range(50)]
    received, size = echoed(messages)
    assert received == messages
    assert size < 50 * 1000 + 10_000
    assert len({id(getattr(each, field)[0].grammar) for each in received}) == 1


def test_both_ends_forget_the_same_grammars(monkeypatch):
    monkeypatch.setattr(grammars, "CAPACITY_BYTES", 35_000)
    rng = random.Random(0)
    numbers = [rng.choices([1, 2, 3, 4, 5, 66, 7777], k=rng.randint(1, 3)) for _ in range(200)]
    messages = [Step(0, arrivals=tuple(map(with_grammar, each))) for each in numbers]
    assert echoed(messages)[0] == messages
