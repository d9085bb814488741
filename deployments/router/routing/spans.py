"""An OpenTelemetry span for each choice, under vLLM's names.

A router makes them, because it alone sees the whole of a request that changes replica, or that ends on none.
"""

import asyncio
import logging
import os
import threading
import time

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from deployments.logs import log_to_terminal
from deployments.router.routing.in_flight import InFlightRequest, Progress
from engine.errors import StartupError

CLOSE_SECONDS = 3.0  # how long a collector that is down may delay a shutdown

_PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
_INSECURE = ("OTEL_EXPORTER_OTLP_TRACES_INSECURE", "OTEL_EXPORTER_OTLP_INSECURE")


class Spans:
    """A thread sends them in batches from a bounded queue, so no request ever waits for the collector."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        log_to_terminal("opentelemetry.exporter")
        logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)  # it would quote each malformed header
        resource = Resource.create({SERVICE_NAME: "forerun", **OTELResourceDetector().detect().attributes})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("forerun")
        self._model_name = model_name

    def add(self, request: InFlightRequest, choice: Progress, reason: str, failure: str | None = None) -> None:
        """The choice has just ended. `failure` is the kind of an error, whose message might quote the prompt."""
        asked, seconds, now = choice.request, request.age, time.time_ns()
        headers = {"traceparent": asked.trace_parent, "tracestate": asked.trace_state}
        span = self._tracer.start_span(
            "llm_request",
            TraceContextTextMapPropagator().extract(headers),
            SpanKind.SERVER,
            {
                "gen_ai.request.id": request.public_id,
                "gen_ai.request.n": len(request.choices),
                "gen_ai.request.max_tokens": asked.stopping.max_tokens,
                "gen_ai.request.temperature": asked.sampling.temperature,
                "gen_ai.request.top_p": asked.sampling.top_p,
                "gen_ai.response.model": self._model_name,
                "gen_ai.response.finish_reasons": (reason,),
                "gen_ai.usage.prompt_tokens": len(asked.prompt),
                "gen_ai.usage.completion_tokens": len(choice.tokens),
                "gen_ai.usage.cache_read.input_tokens": choice.cached_tokens or 0,
                **{f"gen_ai.latency.{name}": value for name, value in _times(choice, seconds).items()},
                "forerun.choice": choice.index,
                "forerun.failovers": request.failovers,
                **{f"forerun.speculation.{name}": value for name, value in _speculation(choice).items()},
            },
            start_time=now - round(seconds * 1e9),
        )
        if reason == "error":
            span.set_status(StatusCode.ERROR)
            span.set_attribute("error.type", failure or "_OTHER")
        span.end(now)

    async def close(self) -> None:
        # The SDK's own wait is 30 s, and an executor's thread would make the process sit that out.
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        await asyncio.to_thread(closing.join, CLOSE_SECONDS)


def _times(choice: Progress, seconds: float) -> dict[str, float]:
    """A phase that the choice never reached is left out, and the one in which it ended lasts until then."""
    started, first_token = choice.milestones
    times = {"e2e": seconds, "time_in_queue": seconds if started is None else started}
    if started is not None:
        times["time_in_model_inference"] = seconds - started
        times["time_in_model_prefill"] = (seconds if first_token is None else first_token) - started
    if first_token is not None:
        times |= {"time_to_first_token": first_token, "time_in_model_decode": seconds - first_token}
    return times


def _speculation(choice: Progress) -> dict[str, float]:
    """Named as in a reply's `metrics`."""
    rate = {"draft_acceptance_rate": choice.accepted / choice.drafted} if choice.drafted else {}
    return {
        "num_spec_steps": choice.drafts,
        "num_draft_tokens": choice.drafted,
        "num_draft_rows": choice.draft_rows,
        "num_accepted_draft_tokens": choice.accepted,
        **rate,
    }


def _exporter(endpoint: str) -> SpanExporter:
    match os.environ.get(_PROTOCOL, "").strip() or "grpc":
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            # As in vLLM, only `https://` means TLS, unless the environment speaks.
            return over_grpc.OTLPSpanExporter(endpoint, insecure=None if any(map(os.getenv, _INSECURE)) else True)
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            if not endpoint.lower().startswith(("http://", "https://")):
                raise StartupError("Over HTTP, --otlp-traces-endpoint is a URL such as http://HOST:4318/v1/traces.")
            return over_http.OTLPSpanExporter(endpoint)
        case other:
            raise StartupError(f"{_PROTOCOL} must be grpc or http/protobuf, not {other!r}.")
