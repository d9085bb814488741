"""One reply, streamed or whole. The whole one is the stream's pieces joined, so the two cannot differ."""

import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response
from starlette.types import Receive, Scope, Send

from deployments.api import errors, wire
from deployments.api.backend import Backend
from deployments.api.job import Job
from deployments.api.outputs import generate_all
from deployments.api.usage import Tally
from deployments.api.wire import Json
from engine.protocol import Finish, Output

logger = logging.getLogger("forerun.api")

_MANY_LOGPROBS = 10_000


class Reply:
    def __init__(self, job: Job, backend: Backend, model: str) -> None:
        self._job = job
        self._backend = backend
        self._tally = Tally(job.prompts)
        self._head = {"id": job.id, "object": job.object_name, "created": int(time.time()), "model": model}

    async def response(self) -> Response:
        return _EventStream(self._events()) if self._job.body.stream else await self._whole()

    async def _whole(self) -> Response:
        pieces: dict[str, list[Json]] = {request_id: [] for request_id in self._job.writers}
        async with aclosing(generate_all(self._backend, self._job.prompts)) as outputs:
            async for output in outputs:
                if piece := self._piece(output):
                    pieces[output.request_id].append(piece)
        choices = [writer.join(pieces[request_id]) for request_id, writer in self._job.writers.items()]
        body = {**self._head, **self._job.extras, "choices": choices, **self._totals()}
        return await wire.large_json_response(body) if self._is_large() else wire.json_response(body)

    async def _events(self) -> AsyncGenerator[bytes, None]:
        options, extras = self._job.body.stream_options, self._job.extras
        # The `openai` package's streaming helper needs the choices to appear in order, each first with its role alone.
        openings = [piece for writer in self._job.writers.values() for piece in writer.openings()]
        async with aclosing(generate_all(self._backend, self._job.prompts)) as outputs:
            async for output in outputs:
                if (latest := self._piece(output)) is None:
                    continue
                for piece in (*openings, latest):
                    chunk = {**self._head, **extras, "choices": [piece]}
                    if options.include_usage or options.continuous_usage_stats:
                        chunk["usage"] = self._tally.usage() if options.continuous_usage_stats else None
                    extras = {}
                    yield wire.event(chunk)
                openings = []
        if options.include_usage:
            yield wire.event({**self._head, "choices": [], **self._totals()})

    def _piece(self, output: Output) -> Json | None:
        if output.finish and output.finish.reason == "error":
            raise errors.GenerationFailed(output.finish.error)
        if output.finish and self._job.prompt_only:
            output = output._replace(tokens=(), logprobs=(), drafted_by=(), accepted=0, finish=Finish("length"))
        self._tally.add(output)
        return self._job.writers[output.request_id].piece(output)

    def _totals(self) -> Json:
        return {"usage": self._tally.usage(), "metrics": self._tally.metrics()}

    def _is_large(self) -> bool:
        first = self._job.prompts[0][0]
        if first.logprobs is None:
            return False
        echoed = (
            sum(len(choices) * len(choices[0].prompt) for choices in self._job.prompts) if first.score_prompt else 0
        )
        return (echoed + self._tally.completion_tokens) * (first.logprobs + 1) > _MANY_LOGPROBS


class _EventStream(Response):
    """Sends its headers only with the first event, so that a failure before it gets a status of its own."""

    def __init__(self, events: AsyncGenerator[bytes, None]) -> None:
        self._events = events
        self.status_code = 200
        self.media_type = "text/event-stream"
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ending = wire.END_OF_STREAM
        async with aclosing(self._events) as events:
            event: bytes | None = await anext(events)
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            while event is not None:
                await send({"type": "http.response.body", "body": event, "more_body": True})
                try:
                    event = await anext(events, None)
                except Exception as error:
                    if not isinstance(error, errors.EXPECTED):
                        logger.exception("A stream failed")
                    event, ending = None, wire.event(errors.describe(error)[1]) + ending
        await send({"type": "http.response.body", "body": ending})
