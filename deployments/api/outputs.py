"""Runs all of a request's prompts on the backend at once."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from deployments.api.backend import Backend
from engine.protocol import Output, Request


def generate_all(backend: Backend, prompts: Sequence[Sequence[Request]]) -> AsyncGenerator[Output, None]:
    """The outputs as they come. Closing the generator aborts every prompt, and so does the failure of one."""
    return backend.generate(prompts[0]) if len(prompts) == 1 else _merge(backend, prompts)


async def _merge(backend: Backend, prompts: Sequence[Sequence[Request]]) -> AsyncGenerator[Output, None]:
    queue: asyncio.Queue[Output | Exception | None] = asyncio.Queue(len(prompts))

    async def forward(choices: Sequence[Request]) -> None:
        try:
            async with aclosing(backend.generate(choices)) as outputs:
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
