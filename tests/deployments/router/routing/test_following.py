"""A request can be followed by its public id, through the log and into a real OTLP receiver."""

import asyncio
import contextlib
import logging
import os
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from deployments.router.backend import Poisonous
from deployments.router.routing import replica_link, spans
from deployments.router.routing.fleet import Fleet
from deployments.scheduler.replica import WorkerLost
from deployments.settings.actor_environment import actor_environment
from engine.config import Config
from engine.errors import StartupError
from test_support.engine import Answer, accepted, drafted
from test_support.fleet import Application, metric, outputs_of, until
from test_support.otlp import collecting
from test_support.server import wait_until

PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
TRACE, PARENT = "ab" * 16, "cd" * 8
PHASES = "time_in_queue", "time_in_model_prefill", "time_in_model_decode"


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("forerun"), "propagate", True)
    caplog.set_level(logging.INFO, "forerun")
    return caplog


def asking(rig, id="inner", **options):
    return rig.request(id=id, **{"public_id": "%s-mine", "max_tokens": 40, "ignore_eos": True} | options)


def traced(rig, scenario, replicas=1, protocol="grpc", new_worker=None):
    """Returns the collector once the router has sent everything."""

    async def run():
        app = Application(rig, new_worker, otlp_traces_endpoint=collector.endpoint, disable_log_requests=False)
        router = await app.start(replicas)
        await scenario(app, router)
        await router.send_spans()

    with collecting(protocol) as collector:
        asyncio.run(run())
    return collector


def times(span):
    prefix = "gen_ai.latency."
    return {name.removeprefix(prefix): value for name, value in span.attributes.items() if name.startswith(prefix)}


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_each_choice_is_a_span_in_the_callers_trace_whose_figures_equal_a_recount(rig, protocol, monkeypatch, log):
    if protocol != "grpc":
        monkeypatch.setenv(PROTOCOL, protocol)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "team=blue")
    caller = {"trace_parent": f"00-{TRACE}-{PARENT}-01", "trace_state": "vendor=1", "prediction": "a secret"}
    choices = [asking(rig, f"inner-{size}", max_tokens=size, logit_bias=((5, 100),), **caller) for size in (20, 30)]
    outputs = []

    async def scenario(app, router):
        outputs.extend(await outputs_of(router, *choices))

    collector = traced(rig, scenario, 1, protocol, lambda: rig.worker(method="suffix", block_size=4))
    assert collector.headers["team"] == "blue"
    assert b"secret" not in collector.bytes
    assert 0 < accepted(outputs) <= drafted(outputs)
    assert any(output.cached_tokens for output in outputs)
    for index, (choice, span) in enumerate(zip(choices, collector.spans, strict=True)):
        own, proto = [output for output in outputs if output.request_id == choice.id], span.proto
        assert (proto.name, proto.kind, span.resource["service.name"]) == (
            "llm_request",
            proto.SPAN_KIND_SERVER,
            "forerun",
        )
        assert (proto.trace_id.hex(), proto.parent_span_id.hex(), proto.trace_state) == (TRACE, PARENT, "vendor=1")
        expected = {
            "gen_ai.request.id": "%s-mine",
            "gen_ai.request.n": 2,
            "forerun.choice": index,
            "gen_ai.response.finish_reasons": ["length"],
            "gen_ai.usage.prompt_tokens": len(choice.prompt),
            "gen_ai.usage.completion_tokens": choice.stopping.max_tokens,
            "gen_ai.usage.cache_read.input_tokens": own[-1].cached_tokens,
            "forerun.speculation.num_spec_steps": sum(bool(output.drafted_by) for output in own),
            "forerun.speculation.num_draft_tokens": drafted(own),
            "forerun.speculation.num_accepted_draft_tokens": accepted(own),
            "forerun.speculation.draft_acceptance_rate": accepted(own) / drafted(own),
        }
        assert {name: span.attributes[name] for name in expected} == expected
        seconds = times(span)
        assert min(seconds.values()) > 0
        assert sum(seconds[phase] for phase in PHASES) == pytest.approx(seconds["e2e"])
        assert (proto.end_time_unix_nano - proto.start_time_unix_nano) / 1e9 == pytest.approx(seconds["e2e"], abs=1e-8)
    assert [line.partition(":")[0] for line in log.messages] == ["%s-mine ended (length)"] * 2


def test_a_malformed_parent_begins_a_trace_and_an_unsampled_one_leaves_no_span(rig, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    headers = {
        "none": ("", ""),
        "malformed": ("00-zz", "a=b"),
        "bad state": (f"00-{TRACE}-{PARENT}-01", "A B"),
        "unsampled": (f"00-{TRACE}-{PARENT}-00", ""),
    }

    async def scenario(app, router):
        for name, (parent, state) in headers.items():
            await outputs_of(router, asking(rig, public_id=name, max_tokens=1, trace_parent=parent, trace_state=state))

    found = traced(rig, scenario).spans
    parents = {span.attributes["gen_ai.request.id"]: span.proto.parent_span_id.hex() for span in found}
    assert parents == {"none": "", "malformed": "", "bad state": PARENT}
    assert found[0].resource["service.name"] == "mine"
    assert "A B" not in caplog.text


def test_a_request_that_changes_replica_is_one_span_and_its_phases_count_from_its_first_replica(rig, log):
    sums = {}

    async def scenario(app, router):
        def die_once(step):
            if step.number == 10 and not app.deaths:
                raise WorkerLost("It died.")

        app.before_step = die_once
        await outputs_of(router, asking(rig))
        for name in "request_prefill_time_seconds", "request_generation_tokens":
            sums[name] = await metric(router, f"{name}_sum")

    (span,) = traced(rig, scenario).spans
    assert (span.attributes["forerun.failovers"], span.attributes["gen_ai.usage.completion_tokens"]) == (1, 40)
    prefill = pytest.approx(times(span)["time_in_model_prefill"])
    assert sums == {"request_prefill_time_seconds": prefill, "request_generation_tokens": 40}
    own = [line.partition(":")[0] for line in log.messages if "mine" in line]
    assert own == ["%s-mine lost its replica.", "%s-mine ended (length)"]
    assert "inner" not in log.text


def test_the_draft_rows_of_both_replicas_reach_the_reply_and_the_span(rig):
    sent, received = [], []

    def with_siblings():
        worker = rig.worker(method="suffix", block_size=4)

        def execute(step):
            result = worker.execute(step)
            outputs = tuple(each._replace(draft_rows=3 * len(each.drafted_by)) for each in result.outputs)
            sent.extend(each.draft_rows for each in outputs)
            return result._replace(outputs=outputs)

        return SimpleNamespace(execute=execute, capacity=worker.capacity)

    async def scenario(app, router):
        def die_once(step):
            if any(output.draft_rows for output in received) and not app.deaths:
                raise WorkerLost("It died.")

        app.before_step = die_once
        async for output in router.generate([asking(rig, max_tokens=200, logit_bias=((5, 100),))]):
            received.append(output)
        assert 0 < await metric(router, "spec_decode_num_draft_rows_total") < sum(sent)  # the successor's share

    (span,) = traced(rig, scenario, new_worker=with_siblings).spans
    rows = span.attributes["forerun.speculation.num_draft_rows"]
    assert span.attributes["forerun.failovers"] == 1
    assert rows == sum(output.draft_rows for output in received) == 3 * drafted(received)


@pytest.mark.parametrize("where", ["running", "unread", "before any replica"])
def test_an_abort_is_one_span_and_one_line_wherever_it_finds_the_request(rig, log, monkeypatch, where):
    if where == "unread":
        monkeypatch.setattr(replica_link, "MOST_UNREAD", 3)
        monkeypatch.setattr(replica_link, "UNREAD_STEPS", 1)
    began = where != "before any replica"

    async def scenario(app, router):
        def idle():
            return not any(replica.held for replica in app.replicas)

        async with contextlib.aclosing(router.generate([asking(rig, max_tokens=400)])) as outputs:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(anext(outputs), 60 if began else 0.01)
            if where == "unread":
                await until(idle)
        await until(idle)

    (span,) = traced(rig, scenario, replicas=int(began)).spans
    assert span.attributes["gen_ai.response.finish_reasons"] == ["abort"]
    assert span.attributes["gen_ai.usage.completion_tokens"] == began
    assert [phase in times(span) for phase in PHASES] == [True, began, began]
    assert not span.proto.status.code
    (line,) = log.messages
    assert line.startswith("%s-mine ended (abort)")


def test_a_request_that_kills_its_replicas_is_a_span_with_an_error(rig, log):
    async def scenario(app, router):
        def die(step):
            raise WorkerLost("It died.")

        app.before_step = die
        with pytest.raises(Poisonous):
            await outputs_of(router, asking(rig))

    (span,) = traced(rig, scenario).spans
    assert (span.proto.status.code, span.attributes["error.type"]) == (span.proto.status.STATUS_CODE_ERROR, "Poisonous")
    assert log.messages[-1] == "%s-mine ended (error) while no replica held it."


@pytest.mark.parametrize("fault", ["hangs", "is down"])
def test_requests_and_a_shutdown_go_on_while_the_collector(rig, monkeypatch, fault):
    monkeypatch.setattr(spans, "CLOSE_SECONDS", 0.01)
    settings = {"BSP_MAX_QUEUE_SIZE": "2", "BSP_MAX_EXPORT_BATCH_SIZE": "1"}
    settings["EXPORTER_OTLP_TRACES_TIMEOUT"] = "1000" if fault == "hangs" else "0.1"
    for name, value in settings.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    request = asking(rig, max_tokens=2)

    async def scenario(endpoint):
        router = await Application(rig, otlp_traces_endpoint=endpoint).start(1)
        answers = [Answer.of(await outputs_of(router, request)) for _ in range(8)]
        await router.send_spans()
        return answers

    with collecting() as collector, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        collector.awake.clear()
        endpoint = collector.endpoint if fault == "hangs" else f"127.0.0.1:{closed.getsockname()[1]}"
        assert asyncio.run(scenario(endpoint)) == [rig.plain(request)] * 8
        assert fault != "hangs" or collector.called.wait(60)
        collector.awake.set()
        wait_until(lambda: not any(thread.name.startswith("OtelBatch") for thread in threading.enumerate()))
    assert len(collector.spans) <= 3  # the queue and one export; the rest were dropped


@pytest.mark.parametrize(("protocol", "cause"), [("http/json", "not 'http/json'"), ("http/protobuf", "is a URL")])
def test_a_protocol_that_cannot_work_stops_the_start(monkeypatch, protocol, cause):
    monkeypatch.setenv(PROTOCOL, protocol)
    with pytest.raises(StartupError, match=cause):
        Fleet(Config("m", otlp_traces_endpoint="127.0.0.1:1"), print)


def test_the_actors_get_opentelemetrys_variables_and_no_others(monkeypatch):
    before = actor_environment()
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    monkeypatch.setenv("MOTEL_KEY", "7")
    assert actor_environment() == before
    assert actor_environment(traces=True) == before | {"OTEL_SERVICE_NAME": "mine"}


def test_opentelemetry_is_not_imported_without_the_flag():
    code = (
        "import sys; from deployments.router.routing.fleet import Config, Fleet; Fleet(Config('m'), print); "
        "print('opentelemetry' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
