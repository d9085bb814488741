"""Runs a job, and sends its reply, streamed or whole."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response

from deployments.router.backend import Backend
from deployments.router.dialects.job import Job
from deployments.router.dialects.outputs import generate_all
from deployments.router.dialects.usage import Tally
from deployments.router.http import encoding, errors
from deployments.router.http.event_stream import EventStream
from engine.errors import RequestError
from engine.protocol import Finish, Output

_MANY_VALUES = 100_000
_VALUES_A_LOGPROB = 10


class Reply:
    def __init__(self, job: Job, backend: Backend) -> None:
        self._work, self._writer, self._stream = job.work, job.writer, job.stream
        self._backend = backend
        self._tally = Tally(job.work.prompts, job.work.unenforced)

    async def response(self) -> Response:
        if self._stream:
            return EventStream(self._events(), lambda error: self._writer.fail(error, self._tally))
        async with aclosing(generate_all(self._backend, self._work.prompts)) as outputs:
            async for output in outputs:
                self._add(output)
        body = self._writer.whole(self._tally)
        return await encoding.large_json_response(body) if self._is_large() else encoding.json_response(body)

    async def _events(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(generate_all(self._backend, self._work.prompts)) as outputs:
            async for output in outputs:
                if said := self._add(output):
                    yield said
        yield self._writer.end(self._tally)

    def _add(self, output: Output) -> bytes:
        if (finish := output.finish) and finish.reason == "error":
            raise RequestError(finish.error) if finish.clients_fault else errors.GenerationFailed(finish.error)
        if finish and self._work.prompt_only:
            output = output._replace(
                tokens=(), logprobs=(), drafted_by=(), accepted=0, draft_rows=0, finish=Finish("length")
            )
        events, thinking_tokens = self._work.decoders[output.request_id].feed(output)
        self._tally.add(output, thinking_tokens)
        return self._writer.add(output, events, self._tally)

    def _is_large(self) -> bool:
        """Any choice may repeat its prompt, as text or as ids."""
        choices = self._work.prompts[0]
        first, prompted, answered = choices[0], self._tally.prompt_tokens * len(choices), self._tally.completion_tokens
        scored = answered * (first.logprobs is not None) + prompted * first.score_prompt
        alternatives = max(first.logprobs or 0, first.prompt_logprobs or 0, len(first.logprob_token_ids))
        return prompted + answered + scored * (alternatives + 1) * _VALUES_A_LOGPROB > _MANY_VALUES
