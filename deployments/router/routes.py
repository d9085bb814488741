"""The routes, over any backend."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib import metadata
from typing import Any, TypeVar

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from deployments.router.backend import Backend, Unavailable
from deployments.router.dialects import tokens
from deployments.router.dialects.chat_reader import read_chat, read_completion
from deployments.router.dialects.intake import Intake
from deployments.router.dialects.job import Job
from deployments.router.dialects.messages_reader import count_tokens, read_messages
from deployments.router.dialects.reply import Reply
from deployments.router.dialects.responses_reader import read_responses
from deployments.router.dialects.schemas import replies
from deployments.router.dialects.schemas.chat import ChatRequest
from deployments.router.dialects.schemas.completions import CompletionRequest
from deployments.router.dialects.schemas.generation import Options
from deployments.router.dialects.schemas.messages import MessagesRequest
from deployments.router.dialects.schemas.responses import ResponsesRequest
from deployments.router.dialects.schemas.tokens import DetokenizeRequest, TokenizeRequest
from deployments.router.http.body import Bodies
from deployments.router.http.caller import Caller, Identified, caller_of
from deployments.router.http.encoding import json_response
from deployments.router.http.errors import handle_errors
from deployments.router.http.exchange import JsonRoute
from deployments.router.http.gate import Admitted, Gate
from deployments.router.http.mounting import mounted
from deployments.router.http.validation import Validator
from engine.grammar.compiler import GrammarCompiler
from engine.plan import Plan

Body = TypeVar("Body", bound=Options)


def create_app(plan: Plan, backend: Backend) -> FastAPI:
    """Raises `StartupError`. The application's lifespan stops the grammar compiler."""
    intake = Intake(plan, lambda: backend.max_model_len)
    compiler = GrammarCompiler(intake.vocabulary, backend.grammar_compiled)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await compiler.close()

    app = FastAPI(
        title="forerun",
        version=metadata.version("forerun"),
        lifespan=lifespan,
        redoc_url=None,
        responses=_failures(replies.ErrorReply),
    )
    app.state.bodies = Bodies()
    app.state.validator = Validator()
    handle_errors(app)
    app.add_middleware(Gate, backend=backend, key_digests=plan.config.api_key)
    app.add_middleware(Identified)
    app.add_middleware(mounted, config=plan.config)
    app.include_router(_generation_routes(backend, intake, compiler))
    app.include_router(_token_routes(intake))
    app.include_router(_status_routes(plan, backend, intake, app.version))
    return app


def _failures(shape: type[replies.Reply]) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": shape, "description": "An error"} for status in ("4XX", "5XX")}


def _generation_routes(backend: Backend, intake: Intake, compiler: GrammarCompiler) -> APIRouter:
    stream: dict[str, Any] = {
        "description": "The reply; with `stream`, server-sent events",
        "content": {"text/event-stream": {"schema": {"type": "string"}}},
    }
    router = APIRouter(route_class=JsonRoute, responses={200: stream})

    async def answer(read: Callable[[Intake, Body, Caller], Job], body: Body, request: Request) -> Response:
        caller = caller_of(request.scope)
        caller.name(body.request_id)
        intake.check_model(body.model)
        job = await asyncio.to_thread(read, intake, body, caller)
        if (grammar := job.work.grammar) is not None:
            job = replace(job, work=job.work.compiled(await compiler.compile(grammar)))
        return Admitted(backend.admission, len(job.work.decoders), Reply(job, backend).response)

    @router.post("/v1/chat/completions", response_model=replies.ChatCompletion)
    async def chat(body: ChatRequest, request: Request) -> Response:
        """Answer a conversation."""
        return await answer(read_chat, body, request)

    @router.post("/v1/completions", response_model=replies.Completion)
    async def complete(body: CompletionRequest, request: Request) -> Response:
        """Continue one prompt, or several."""
        return await answer(read_completion, body, request)

    @router.post("/v1/responses")
    async def responses(body: ResponsesRequest, request: Request) -> Response:
        """Answer a conversation with a response of OpenAI's Responses API. Nothing is stored."""
        return await answer(read_responses, body, request)

    @router.post("/v1/messages", responses=_failures(replies.AnthropicErrorReply))
    async def messages(body: MessagesRequest, request: Request) -> Response:
        """Answer a conversation with a message of Anthropic's Messages API."""
        return await answer(read_messages, body, request)

    return router


def _token_routes(intake: Intake) -> APIRouter:
    router = APIRouter(route_class=JsonRoute)

    @router.post("/tokenize", response_model=replies.Tokenized)
    async def tokenize(body: TokenizeRequest) -> Response:
        """The tokens that the model would see for a prompt or a conversation."""
        return json_response(await asyncio.to_thread(tokens.tokenize, intake, body))

    @router.post("/detokenize", response_model=replies.Detokenized)
    async def detokenize(body: DetokenizeRequest) -> Response:
        """The text of tokens, special ones included."""
        return json_response(await asyncio.to_thread(tokens.detokenize, intake, body))

    @router.post(
        "/v1/messages/count_tokens", response_model=replies.TokenCount, responses=_failures(replies.AnthropicErrorReply)
    )
    async def count(body: MessagesRequest) -> Response:
        """How many tokens the model would see for a request to /v1/messages."""
        return json_response(await asyncio.to_thread(count_tokens, intake, body))

    return router


def _status_routes(plan: Plan, backend: Backend, intake: Intake, installed: str) -> APIRouter:
    router = APIRouter()
    started = int(time.time())

    def described(name: str) -> replies.Model:
        return replies.Model(id=name, created=started, root=plan.config.model, max_model_len=intake.max_model_len())

    @router.get("/v1/models/", include_in_schema=False)
    @router.get("/v1/models")
    async def models() -> replies.ModelList:
        """The names that requests may use."""
        return replies.ModelList(data=[described(name) for name in plan.model_names])

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> replies.Model:
        """One of those names."""
        intake.check_model(name)
        return described(name)

    @router.get("/load")
    async def load() -> replies.Load:
        """The choices that this router holds, running or waiting."""
        return replies.Load(server_load=backend.admission.held)

    @router.post("/ping", response_class=Response)
    @router.get("/ping", response_class=Response)
    @router.get("/health", response_class=Response)
    async def health() -> Response:
        """200 while a request could be served, and 503 otherwise."""
        if not await backend.healthy():
            raise Unavailable("No replica can serve a request now.")
        return Response()

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Metrics in Prometheus's text format."""
        return Response(await backend.metrics(), media_type=CONTENT_TYPE_LATEST)

    @router.get("/version")
    async def version() -> replies.Version:
        """The version of forerun."""
        return replies.Version(version=installed)

    return router
