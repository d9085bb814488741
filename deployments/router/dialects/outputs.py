"""Runs all of a request's prompts on the backend, at once unless what they share is large."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from deployments.router.backend import Backend
from engine.protocol import Output, Request

_COPIED_CHARACTERS = 32 << 20  # each prompt takes its own copy of the grammar, stops and prediction to its replica


def generate_all(backend: Backend, prompts: Sequence[Sequence[Request]]) -> AsyncGenerator[Output, None]:
    """The outputs as they come. Closing the generator aborts every prompt, and so does the failure of one."""
    return backend.generate(prompts[0]) if len(prompts) == 1 else _merge(backend, prompts)


async def _merge(backend: Backend, prompts: Sequence[Sequence[Request]]) -> AsyncGenerator[Output, None]:
    queue: asyncio.Queue[Output | Exception | None] = asyncio.Queue(len(prompts))
    copies = asyncio.Semaphore(max(1, _COPIED_CHARACTERS // (_shared_characters(prompts[0][0]) or 1)))

    async def forward(choices: Sequence[Request]) -> None:
        try:
            async with copies, aclosing(backend.generate(choices)) as outputs:
                async for output in outputs:
                    await queue.put(output)
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    tasks = [asyncio.create_task(forward(choices)) for choices in prompts]
    try:
        for _ in tasks:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _shared_characters(choice: Request) -> int:
    texts = choice.grammar.serialized if choice.grammar else "", choice.prediction or "", *choice.stopping.strings
    return sum(map(len, texts))
