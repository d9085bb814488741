"""The routes, over any backend."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import metadata
from typing import Any

from fastapi import APIRouter, FastAPI, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from deployments.router.backend import Backend, Unavailable
from deployments.router.dialects.intake import Intake
from deployments.router.dialects.job import Job
from deployments.router.dialects.reply import Reply
from deployments.router.dialects.schemas import replies
from deployments.router.dialects.schemas.chat import ChatRequest
from deployments.router.dialects.schemas.completions import CompletionRequest
from deployments.router.dialects.schemas.tokens import DetokenizeRequest, TokenizeRequest
from deployments.router.http.body import Bodies
from deployments.router.http.encoding import json_response
from deployments.router.http.errors import handle_errors
from deployments.router.http.exchange import JsonRoute
from deployments.router.http.gate import Admitted, Gate
from deployments.router.http.mounting import mounted
from deployments.router.http.validation import Validator
from engine.grammar.compiler import GrammarCompiler
from engine.plan import Plan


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

    failure = {"model": replies.ErrorReply, "description": "An error"}
    app = FastAPI(
        title="forerun",
        version=metadata.version("forerun"),
        lifespan=lifespan,
        redoc_url=None,
        responses={"4XX": failure, "5XX": failure},
    )
    app.state.bodies = Bodies()
    app.state.validator = Validator()
    handle_errors(app)
    app.add_middleware(Gate, backend=backend, key_digests=plan.config.api_key)
    app.add_middleware(mounted, config=plan.config)
    app.include_router(_generation_routes(plan, backend, intake, compiler))
    app.include_router(_token_routes(intake))
    app.include_router(_status_routes(plan, backend, intake, app.version))
    return app


def _generation_routes(plan: Plan, backend: Backend, intake: Intake, compiler: GrammarCompiler) -> APIRouter:
    stream: dict[str, Any] = {
        "description": "The reply; with `stream`, server-sent events that hold its chunks and then `[DONE]`",
        "content": {"text/event-stream": {"schema": {"type": "string"}}},
    }
    router = APIRouter(route_class=JsonRoute, responses={200: stream})

    async def answer(job: Job) -> Response:
        if job.grammar is not None:
            job = job.compiled(await compiler.compile(job.grammar))
        return Admitted(backend.admission, len(job.writers), Reply(job, backend, plan.model_names[0]).response)

    @router.post("/v1/chat/completions", response_model=replies.ChatCompletion)
    async def chat(body: ChatRequest) -> Response:
        """Answer a conversation."""
        return await answer(await asyncio.to_thread(intake.chat, body))

    @router.post("/v1/completions", response_model=replies.Completion)
    async def complete(body: CompletionRequest) -> Response:
        """Continue one prompt, or several."""
        return await answer(await asyncio.to_thread(intake.completion, body))

    return router


def _token_routes(intake: Intake) -> APIRouter:
    router = APIRouter(route_class=JsonRoute)

    @router.post("/tokenize", response_model=replies.Tokenized)
    async def tokenize(body: TokenizeRequest) -> Response:
        """The tokens that the model would see for a prompt or a conversation."""
        return json_response(await asyncio.to_thread(intake.tokenize, body))

    @router.post("/detokenize", response_model=replies.Detokenized)
    async def detokenize(body: DetokenizeRequest) -> Response:
        """The text of tokens, special ones included."""
        return json_response(await asyncio.to_thread(intake.detokenize, body))

    return router


def _status_routes(plan: Plan, backend: Backend, intake: Intake, installed: str) -> APIRouter:
    router = APIRouter()
    started = int(time.time())

    @router.get("/v1/models")
    async def models() -> replies.ModelList:
        """The names that requests may use."""
        length = intake.max_model_len()
        facts: dict[str, Any] = {"created": started, "root": plan.config.model, "max_model_len": length}
        return replies.ModelList(data=[replies.Model(id=name, **facts) for name in plan.model_names])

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
