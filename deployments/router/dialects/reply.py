"""One reply, streamed or whole. The whole one is the stream's pieces joined, so the two cannot differ."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response

from deployments.router.backend import Backend
from deployments.router.dialects.job import Job
from deployments.router.dialects.outputs import generate_all
from deployments.router.dialects.schemas.generation import StreamOptions
from deployments.router.dialects.usage import Tally
from deployments.router.http import encoding, errors
from deployments.router.http.encoding import Json
from deployments.router.http.event_stream import EventStream
from engine.protocol import Finish, Output

_MANY_VALUES = 100_000
_VALUES_A_LOGPROB = 10


class Reply:
    def __init__(self, job: Job, backend: Backend, model: str) -> None:
        self._job = job
        self._backend = backend
        self._tally = Tally(job.prompts)
        self._head = {"id": job.id, "object": job.object_name, "created": int(time.time()), "model": model}

    async def response(self) -> Response:
        return EventStream(self._events(self._job.stream)) if self._job.stream else await self._whole()

    async def _whole(self) -> Response:
        pieces: dict[str, list[Json]] = {request_id: [] for request_id in self._job.writers}
        async with aclosing(generate_all(self._backend, self._job.prompts)) as outputs:
            async for output in outputs:
                if piece := self._piece(output):
                    pieces[output.request_id].append(piece)
        choices = [writer.join(pieces[request_id]) for request_id, writer in self._job.writers.items()]
        body = {**self._head, **self._job.extras, "choices": choices, **self._totals()}
        return await encoding.large_json_response(body) if self._is_large() else encoding.json_response(body)

    async def _events(self, options: StreamOptions) -> AsyncGenerator[bytes, None]:
        extras = self._job.extras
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
                    yield encoding.event(chunk)
                openings = []
        if options.include_usage:
            yield encoding.event({**self._head, "choices": [], **self._totals()})

    def _piece(self, output: Output) -> Json | None:
        if output.finish and output.finish.reason == "error":
            raise errors.GenerationFailed(output.finish.error)
        if output.finish and self._job.prompt_only:
            output = output._replace(tokens=(), logprobs=(), drafted_by=(), accepted=0, finish=Finish("length"))
        if not output.reproducible:
            self._head["reproducible"] = False
        self._tally.add(output)
        return self._job.writers[output.request_id].piece(output)

    def _totals(self) -> Json:
        return {"usage": self._tally.usage(), "metrics": self._tally.metrics()}

    def _is_large(self) -> bool:
        """Any choice may repeat its prompt, as text or as ids."""
        first, usage = self._job.prompts[0], self._tally.usage()
        prompted, answered = usage["prompt_tokens"] * len(first), usage["completion_tokens"]
        scored = answered + prompted * first[0].score_prompt
        logprobs = 0 if first[0].logprobs is None else scored * (first[0].logprobs + 1)
        return prompted + answered + logprobs * _VALUES_A_LOGPROB > _MANY_VALUES
